//! Consul's ACLs: the tokens that `attache up` makes for a cluster's jobs.

use reqwest::{Method, StatusCode};
use serde::Deserialize;
use serde_json::json;

use super::client::Request;
use super::{Client, Error, Settings, Token};
use crate::credentials::Secret;

/// A token with a policy of its own.
pub struct Grant<'a> {
    /// Of the policy.
    pub name: &'a str,
    pub rules: &'a str,
    /// Both are UUIDs.
    pub accessor: &'a str,
    pub secret: &'a Secret,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ListedPolicy {
    #[serde(rename = "ID")]
    id: String,
    name: String,
}

impl Client {
    /// Whether ACLs are on, and this client gets in by a token.
    pub async fn uses_acls(&self) -> Result<bool, Error> {
        if self.settings().token.is_none() {
            return Ok(false);
        }
        match self.send("its own token", Request::new(Method::GET, "acl/token/self".into())).await {
            Err(Error::Unexpected { status: 401, .. }) => Ok(false),
            reply => reply.map(|_| true),
        }
    }

    /// Whether Consul knows the token.
    pub async fn knows(&self, secret: &Secret) -> Result<bool, Error> {
        let holder = Self::new(Settings { token: Some(Token::Value(secret.clone())), ..self.settings().clone() });
        match holder.uses_acls().await {
            Err(Error::Denied { .. }) => Ok(false),
            known => known,
        }
    }

    /// Fails if this client may not make tokens. It changes nothing: a policy needs a name.
    pub async fn may_grant(&self) -> Result<(), Error> {
        match self.send("its ACLs", Request::with_json(Method::PUT, "acl/policy", &json!({}))).await {
            Err(Error::Unexpected { status, .. }) if status != 401 => Ok(()),
            reply => reply.map(drop),
        }
    }

    /// Makes the policy and the token, unless they exist.
    pub async fn grant(&self, Grant { name, rules, accessor, secret }: &Grant<'_>) -> Result<(), Error> {
        let token = json!({
            "AccessorID": accessor,
            "SecretID": secret.expose(),
            "Description": name,
            "Policies": [{ "Name": name }],
        });
        for (path, body) in [("acl/policy", json!({ "Name": name, "Rules": rules })), ("acl/token", token)] {
            match self
                .send(&format!("the policy {name} and its token"), Request::with_json(Method::PUT, path, &body))
                .await
            {
                Err(Error::Unexpected { cause, .. }) if cause.contains("already") => {}
                reply => drop(reply?),
            }
        }
        Ok(())
    }

    /// Deletes the token and its policy, if they exist.
    pub async fn revoke(&self, Grant { name, accessor, secret, .. }: &Grant<'_>) -> Result<(), Error> {
        let resource = format!("the policy {name} and its token");
        if self.knows(secret).await? {
            self.send(&resource, Request::new(Method::DELETE, format!("acl/token/{accessor}"))).await?;
        }
        let reply = self.send(&resource, Request::new(Method::GET, "acl/policies".into())).await?;
        let policies: Vec<ListedPolicy> =
            if reply.status == StatusCode::NOT_FOUND { Vec::new() } else { reply.json()? };
        for policy in policies.iter().filter(|policy| policy.name == *name) {
            self.send(&resource, Request::new(Method::DELETE, format!("acl/policy/{}", policy.id))).await?;
        }
        Ok(())
    }
}
