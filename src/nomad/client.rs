//! Sends requests to Nomad, each once.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::Context;
use reqwest::header::{HeaderMap, HeaderValue};
use reqwest::{Method, RequestBuilder, StatusCode, Url};
use serde::de::DeserializeOwned;
use serde_json::json;

use super::schedule::{self, Evaluation};
use crate::credentials::unused_tls;
use crate::model::{Condition, JobName, Order, Reason, Schedule};

/// How much of an answer that is not a success a message repeats.
const QUOTED: usize = 200;

/// Where Nomad's API is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Endpoint {
    /// The Task API.
    Socket(PathBuf),
    Http(Url),
}

impl FromStr for Endpoint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let is_plain = |url: &Url| url.scheme() == "http" && !url.as_str().contains(['@', '?', '#']);
        match text.strip_prefix("unix://") {
            Some(path) if path.starts_with('/') => Ok(Self::Socket(path.into())),
            _ => text.parse().ok().filter(is_plain).map(Self::Http).ok_or(
                "expected unix://${NOMAD_SECRETS_DIR}/api.sock, which needs no certificate, or http://HOST:PORT; the \
                 token goes in NOMAD_TOKEN",
            ),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Socket(path) => write!(f, "unix://{}", path.display()),
            Self::Http(url) => f.write_str(url.as_str().trim_end_matches('/')),
        }
    }
}

/// A handle on the task group that this process runs in.
pub struct Client {
    endpoint: Endpoint,
    base: Url,
    job: JobName,
    http: reqwest::Client,
}

impl Client {
    /// No request takes longer.
    pub const TIMEOUT: Duration = Duration::from_secs(3);

    /// Sends nothing yet.
    pub fn new(endpoint: Endpoint) -> anyhow::Result<Self> {
        let job = super::own_job().context(
            "--nomad-addr needs NOMAD_NAMESPACE, NOMAD_JOB_ID and NOMAD_GROUP_NAME; run the agent as a task of the job",
        )?;
        let mut headers = HeaderMap::new();
        if let Some(token) = super::variable("NOMAD_TOKEN") {
            let mut token = HeaderValue::from_str(&token).context("NOMAD_TOKEN has a character that no token has")?;
            token.set_sensitive(true);
            headers.insert("X-Nomad-Token", token);
        }
        let builder = reqwest::Client::builder().use_preconfigured_tls(unused_tls()).default_headers(headers);
        let builder = builder.redirect(reqwest::redirect::Policy::none()).no_proxy().timeout(Self::TIMEOUT);
        let (builder, base) = match &endpoint {
            Endpoint::Socket(path) => (builder.unix_socket(path.as_path()), "http://localhost".parse()?),
            Endpoint::Http(url) => (builder, url.clone()),
        };
        Ok(Self { endpoint, base, job, http: builder.build()? })
    }

    pub async fn schedule(&self) -> Result<Schedule, Condition> {
        let id = self.job.id.as_str();
        // The job comes first, so that its index is older than all that an order rests on.
        let job = self.get(&["job", id]).await?;
        let paths = (["job", id, "allocations"], ["job", id, "deployment"], ["nodes"]);
        let (allocations, deployment, nodes): (Vec<_>, _, Vec<_>) =
            futures::try_join!(self.get(&paths.0), self.get(&paths.1), self.get(&paths.2))?;
        let mut schedule = schedule::of(&self.job.group, &job, &allocations, deployment, &nodes)
            .ok_or_else(|| self.unreachable(format!("the job {id:?} has no group {:?}", self.job.group)))?;
        if schedule::lacks_allocations(&schedule) {
            let evaluations: Vec<Evaluation> = self.get(&["job", id, "evaluations"]).await?;
            schedule.unplaced = schedule::why_unplaced(&self.job.group, &evaluations, &allocations);
        }
        Ok(schedule)
    }

    pub async fn carry_out(&self, order: &Order) -> Result<(), Condition> {
        let (what, why) = order.describe();
        let request = match order {
            Order::Scale { count, index } => self.request(Method::POST, &["job", &self.job.id, "scale"]).json(&json!({
                "Count": count,
                "Target": { "Group": self.job.group },
                "JobModifyIndex": index,
                "Message": format!("attache: {why}"),
            })),
            Order::Relocate(allocation) => self.request(Method::POST, &["allocation", &allocation.id, "stop"]),
        };
        self.send(request, &what).await.map(drop)
    }

    async fn get<T: DeserializeOwned>(&self, path: &[&str]) -> Result<T, Condition> {
        let what = format!("read /v1/{}", path.join("/"));
        let body = self.send(self.request(Method::GET, path), &what).await?;
        serde_json::from_str(&body).map_err(|_| self.unreachable(format!("its answer is not Nomad's, asked to {what}")))
    }

    fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = self.base.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().push("v1").extend(path);
        }
        self.http.request(method, url).query(&[("namespace", &self.job.namespace)])
    }

    async fn send(&self, request: RequestBuilder, what: &str) -> Result<String, Condition> {
        let failure = |error: reqwest::Error| {
            let root = std::iter::successors(std::error::Error::source(&error), |cause| cause.source()).last();
            self.unreachable(root.filter(|_| !error.is_timeout()).map_or("no answer in time".into(), |e| e.to_string()))
        };
        let response = request.send().await.map_err(failure)?;
        match (response.status(), response.text().await.map_err(failure)?) {
            (status, body) if status.is_success() => Ok(body),
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _) => Err(Reason::NomadDenied.warns(
                format!("Nomad at {} does not let the leader {what}", self.endpoint),
                "Give the task `identity { env = true }` and the policy in example/nomad/steer.hcl. Until then, change \
                 the job's count by hand",
            )),
            (status, body) => {
                let cause: String = body.trim().chars().take(QUOTED).collect();
                Err(self.unreachable(format!("it answered {}, asked to {what}: {cause}", status.as_u16())))
            }
        }
    }

    fn unreachable(&self, cause: String) -> Condition {
        Reason::NomadUnreachable.warns(
            format!("Nomad at {} cannot be used: {cause}", self.endpoint),
            "Check --nomad-addr, and that Nomad has a leader. Until then, change the job's count by hand",
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_a_socket_or_a_url_without_a_secret() {
        for text in ["unix:///secrets/api.sock", "http://127.0.0.1:4646"] {
            assert_eq!(format!(" {text}\n").parse::<Endpoint>().unwrap().to_string(), text);
        }
        for text in ["", "unix://api.sock", "127.0.0.1:4646", "https://nomad", "http://u:p@nomad", "http://n?token=t"] {
            assert!(text.parse::<Endpoint>().is_err(), "{text}");
        }
    }
}
