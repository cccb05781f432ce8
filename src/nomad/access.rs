//! Nomad's ACLs and namespaces.

use reqwest::Method;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::api::{Api, Error, found};
use crate::model::JobName;

const STEERING_RULES: &str = include_str!("../../example/nomad/steer.hcl");

/// What the operator's token may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Authority {
    /// ACLs are off.
    Unchecked,
    Management,
    /// What its policies say. It can make neither a namespace nor a policy.
    Limited,
}

/// The policy that lets a job's agents steer it.
pub struct Policy {
    pub name: String,
    job: JobName,
    rules: String,
}

impl Policy {
    pub fn of(job: &JobName) -> Self {
        let rules = STEERING_RULES.lines().filter(|line| !line.starts_with('#')).collect::<Vec<_>>().join("\n");
        let rules = rules.replace("namespace \"default\"", &format!("namespace {}", json!(job.namespace)));
        Self { name: format!("attache-{}", job.id), job: job.clone(), rules }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Token {
    #[serde(rename = "AccessorID")]
    accessor_id: String,
    #[serde(rename = "Type")]
    kind: String,
}

impl Api {
    pub async fn authority(&self) -> Result<Authority, Error> {
        match self.json::<Token>(self.request(Method::GET, &["acl", "token", "self"]), "in").await {
            Ok(token) if token.accessor_id == "acls-disabled" => Ok(Authority::Unchecked),
            Ok(token) if token.kind == "management" => Ok(Authority::Management),
            Ok(_) => Ok(Authority::Limited),
            Err(error) if error.says("ACL support disabled") => Ok(Authority::Unchecked),
            // The anonymous policy may allow all that follows.
            Err(Error::Denied { .. } | Error::Refused { .. }) => Ok(Authority::Limited),
            Err(error) => Err(error),
        }
    }

    /// Whether Nomad has the policy as it should be. Only a management token, or one with that policy, can tell.
    pub async fn has_policy(&self, Policy { name, job, rules }: &Policy) -> Result<bool, Error> {
        let stored: Option<Value> = found(self.get(&["acl", "policy", name]).await)?;
        let is_bound = |acl: &Value| acl["Namespace"] == job.namespace && acl["JobID"] == job.id;
        Ok(stored.is_some_and(|stored| stored["Rules"] == *rules && is_bound(&stored["JobACL"])))
    }

    pub async fn put_policy(&self, Policy { name, job, rules }: &Policy) -> Result<(), Error> {
        let body = json!({
            "Name": name,
            "Description": format!("Lets the agents of {} steer their job", job.id),
            "Rules": rules,
            "JobACL": { "Namespace": job.namespace, "JobID": job.id, "Group": job.group, "Task": super::AGENT_TASK },
        });
        let request = self.post(&["acl", "policy", name], &body);
        self.send(request, &format!("write the policy {name}")).await.map(drop)
    }

    pub async fn delete_policy(&self, Policy { name, .. }: &Policy) -> Result<(), Error> {
        let request = self.request(Method::DELETE, &["acl", "policy", name]);
        found(self.send(request, &format!("delete the policy {name}")).await).map(drop)
    }

    /// Fails if the token may not create volumes. It changes nothing: a volume needs a name.
    pub async fn may_create_volumes(&self) -> Result<(), Error> {
        let request = self.request(Method::PUT, &["volume", "host", "create"]).json(&json!({ "Volume": {} }));
        match self.send(request, "create host volumes").await {
            Err(Error::Refused { .. }) => Ok(()),
            answer => answer.map(drop),
        }
    }

    pub async fn has_namespace(&self) -> Result<bool, Error> {
        Ok(found(self.get::<IgnoredAny>(&["namespace", self.namespace()]).await)?.is_some())
    }

    pub async fn create_namespace(&self) -> Result<(), Error> {
        let name = self.namespace();
        let request = self.post(&["namespace", name], &json!({ "Name": name }));
        self.send(request, &format!("create the namespace {name}")).await.map(drop)
    }

    /// Nomad refuses while anything is left in it.
    pub async fn delete_namespace(&self) -> Result<(), Error> {
        let name = self.namespace();
        let request = self.request(Method::DELETE, &["namespace", name]);
        self.send(request, &format!("delete the namespace {name}")).await.map(drop)
    }
}
