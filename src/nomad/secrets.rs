//! Nomad's variables, which hold a job's secrets.

use std::collections::BTreeMap;

use reqwest::{Method, RequestBuilder, StatusCode};
use serde::Deserialize;
use serde_json::json;

use super::api::{Api, Error, found};

/// What one variable holds. It has no `Debug`, so that it cannot be printed by accident.
#[derive(Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Items {
    /// 0 if the variable does not exist.
    pub modify_index: u64,
    pub items: BTreeMap<String, String>,
}

impl Items {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.items.get(name).map(String::as_str)
    }

    pub fn has(&self, name: &str) -> bool {
        self.items.contains_key(name)
    }

    pub fn set(&mut self, name: &str, value: String) {
        self.items.insert(name.to_owned(), value);
    }
}

impl Api {
    /// Empty if there is no such variable.
    pub async fn items(&self, path: &str) -> Result<Items, Error> {
        let read = self.json(self.at(Method::GET, path), &format!("read the variable {path}")).await;
        found(read).map(Option::unwrap_or_default)
    }

    /// Writes the variable if it is as it was when `items` were read. Tells whether it did.
    pub async fn put_items(&self, path: &str, items: &Items) -> Result<bool, Error> {
        let request = self.at(Method::PUT, path).query(&[("cas", items.modify_index)]);
        let body = json!({ "Path": path, "Namespace": self.namespace(), "Items": items.items });
        match self.send(request.json(&body), &format!("write the variable {path}")).await {
            // The answer has the other's items.
            Err(error) if error.has_status(StatusCode::CONFLICT) => Ok(false),
            written => written.map(|_| true),
        }
    }

    /// Fails if the token may not write the variable. It changes nothing: no variable has this index.
    pub async fn may_put_items(&self, path: &str) -> Result<(), Error> {
        let items = Items { modify_index: u64::MAX >> 1, items: [("none".to_owned(), "none".to_owned())].into() };
        match self.put_items(path, &items).await {
            Err(Error::Refused { .. }) => Ok(()),
            answer => answer.map(drop),
        }
    }

    pub async fn delete_items(&self, path: &str) -> Result<(), Error> {
        found(self.send(self.at(Method::DELETE, path), &format!("delete the variable {path}")).await).map(drop)
    }

    fn at(&self, method: Method, path: &str) -> RequestBuilder {
        self.request(method, &["var"].into_iter().chain(path.split('/')).collect::<Vec<_>>())
    }
}
