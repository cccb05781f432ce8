//! The values of the jobs' variables. Nomad passes over a name that it does not know, so they are checked here.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use hcl::eval::{Context, Evaluate};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::files::{BACKUP_PREFIX, DEFAULTS, SHARED};
use crate::nomad::Submission;

/// They are stored in one value of Consul, which every agent reads.
const LARGEST: usize = 64 * 1024;
/// The HCL parser calls itself for each bracket and sign.
const MOST_SIGNS: usize = 400;

/// Those that are set, each of its variable's type. Any other has its default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Variables {
    variables: BTreeMap<String, Value>,
}

impl Variables {
    /// Takes in a `NAME=VALUE` as `nomad job run -var` does: text stands as it is, and a list or a map is HCL.
    pub fn assign(&mut self, assignment: &str) -> Result<()> {
        let (name, text) = assignment.split_once('=').context("--var takes NAME=VALUE")?;
        self.put(name.trim(), from_flag(name.trim(), text)?)
    }

    /// Takes in a variable file, in HCL or JSON.
    pub fn read(&mut self, path: &Path) -> Result<()> {
        let mut read = || {
            let mut text = String::new();
            std::fs::File::open(path)?.take(LARGEST as u64 + 1).read_to_string(&mut text)?;
            // The files of `nomad job run` have these two.
            let values =
                from_file(&text)?.into_iter().filter(|(name, _)| !["cluster", "count"].contains(&name.as_str()));
            values.into_iter().try_for_each(|(name, value)| self.put(&name, value))
        };
        read().with_context(|| format!("in {}", path.display()))
    }

    /// Those that a job was run with. `prefix` is that of its own. Nomad has passed over any that it does not know.
    pub fn submitted(submission: &Submission, prefix: &str) -> Result<Self> {
        let mut variables = Self::default();
        let known = |name: &str| Some(format!("{prefix}{name}")).filter(|name| DEFAULTS.contains_key(name));
        for (name, value) in from_file(&submission.variables)? {
            known(&name).map_or(Ok(()), |name| variables.put(&name, value))?;
        }
        for (name, text) in submission.variable_flags.iter().flatten() {
            known(name).map_or(Ok(()), |name| variables.put(&name, from_flag(&name, text)?))?;
        }
        Ok(variables)
    }

    fn put(&mut self, name: &str, value: Value) -> Result<()> {
        let default = default_of(name)?;
        let kind = match default {
            Value::Bool(_) => "true or false",
            Value::Number(_) => "a whole number",
            Value::Array(_) => "a list of texts, as in [\"a\", \"b\"]",
            Value::Object(_) => "a map of texts, as in { NAME = \"value\" }",
            Value::String(_) | Value::Null => "text",
        };
        let value = converted(value, default).with_context(|| format!("the variable {name} must be {kind}"))?;
        self.variables.insert(name.to_owned(), value);
        ensure!(self.to_json().len() <= LARGEST, "the variables may have {LARGEST} bytes in all; shorten {name}");
        Ok(())
    }

    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.variables.insert(name.to_owned(), value.into());
    }

    /// These, and `others` over them.
    pub fn with(mut self, others: &Self) -> Self {
        self.variables.extend(others.variables.clone());
        self
    }

    pub fn is_set(&self, name: &str) -> bool {
        self.variables.contains_key(name)
    }

    fn value(&self, name: &str) -> &Value {
        self.variables.get(name).or(DEFAULTS.get(name)).unwrap_or(&Value::Null)
    }

    pub fn text(&self, name: &str) -> &str {
        self.value(name).as_str().unwrap_or_default()
    }

    pub fn flag(&self, name: &str) -> bool {
        *self.value(name) == true
    }

    pub fn number(&self, name: &str) -> u64 {
        self.value(name).as_u64().unwrap_or(0)
    }

    /// The items of a list, or the keys of a map.
    pub fn list(&self, name: &str) -> Vec<&str> {
        let items = self.value(name).as_array().into_iter().flatten().filter_map(Value::as_str);
        items.chain(self.value(name).as_object().into_iter().flat_map(Map::keys).map(String::as_str)).collect()
    }

    pub fn has_secret(&self, item: &str) -> bool {
        self.list("secrets").contains(&item)
    }

    /// Fails if one holds a secret. They are stored in Consul, and shown by Nomad to all who may read the job.
    pub fn ensure_public(&self) -> Result<()> {
        for line in self.list("redis_config").into_iter().flat_map(str::lines) {
            let name = line.split_whitespace().next().unwrap_or_default().to_lowercase();
            ensure!(
                !["user", "requirepass", "masterauth", "primaryauth"].contains(&name.as_str()),
                "redis_config has a line for {name}, and variables are not secret. Put it in the item redis_conf of the job's \
             Nomad variable"
            );
        }
        for variable in ["agent_env", "backup_env"] {
            let is_secret =
                |key: &&str| ["_TOKEN", "_PASSWORD", "_SECRET_ACCESS_KEY"].iter().any(|end| key.ends_with(end));
            if let Some(key) = self.list(variable).into_iter().find(is_secret) {
                bail!("{variable} has {key}, and variables are not secret. Put it in the job's Nomad variable");
            }
        }
        for variable in ["attache_url", "consul_addr", "backup_to"] {
            let has_login = url::Url::parse(self.text(variable)).is_ok_and(|url| url.password().is_some());
            ensure!(!has_login, "{variable} has a password in it, and variables are not secret");
        }
        Ok(())
    }

    /// Adds to a list what it lacks.
    pub fn include(&mut self, name: &str, items: &[&str]) {
        let mut all: Vec<_> = self.list(name).into_iter().chain(items.iter().copied()).map(str::to_owned).collect();
        all.sort();
        all.dedup();
        self.set(name, all);
    }

    /// A line for each variable that has another value than in `before`.
    pub fn changes(&self, before: &Self) -> Vec<String> {
        let changed = DEFAULTS.keys().filter(|name| self.value(name) != before.value(name));
        let line = |name: &String| match name.as_str() {
            // These may hold a secret, or may have held one.
            "attache_url" | "agent_env" | "backup_env" | "redis_config" => format!("{name} to another value"),
            _ => format!("{name}: {} -> {}", before.value(name), self.value(name)),
        };
        changed.map(line).collect()
    }

    fn to_json(&self) -> String {
        Value::from_iter(self.variables.clone()).to_string()
    }

    /// The variable file of the cluster's job.
    pub fn for_cluster(&self, cluster: &str, count: usize) -> String {
        let mut own = self.clone();
        own.variables.retain(|name, _| !name.starts_with(BACKUP_PREFIX));
        own.set("cluster", cluster);
        own.set("count", count);
        own.to_json()
    }

    /// The variable file of the backup job.
    pub fn for_backup(&self, cluster: &str) -> String {
        let own = |(name, value): (&String, &Value)| {
            let name = name.strip_prefix(BACKUP_PREFIX).or(SHARED.into_iter().find(|shared| shared == name))?;
            Some((name.to_owned(), value.clone()))
        };
        let mut own = Self { variables: self.variables.iter().filter_map(own).collect() };
        own.set("cluster", cluster);
        own.to_json()
    }
}

fn default_of(name: &str) -> Result<&'static Value> {
    DEFAULTS.get(name).ok_or_else(|| match name {
        "cluster" => anyhow!("the variable cluster is set by --cluster"),
        "count" => anyhow!("the variable count follows from --primaries and --replicas"),
        _ => {
            let nearest = DEFAULTS.keys().min_by_key(|known| strsim::levenshtein(known, &name.to_lowercase()));
            anyhow!("the job has no variable {name:.40?}; the nearest is {}", nearest.map_or("", String::as_str))
        }
    })
}

fn from_flag(name: &str, text: &str) -> Result<Value> {
    match default_of(name)? {
        // What does not parse is then refused for its type.
        Value::Array(_) | Value::Object(_) => {
            Ok(from_file(&format!("value = {text}\n")).ok().and_then(|mut all| all.remove("value")).unwrap_or_default())
        }
        _ => Ok(text.into()),
    }
}

/// Its errors say where, and quote nothing: the file may have a secret.
fn from_file(text: &str) -> Result<Map<String, Value>> {
    ensure!(text.len() <= LARGEST, "it has more than {LARGEST} bytes");
    let text = text.trim_start_matches('\u{feff}');
    if text.trim_start().starts_with('{') {
        return serde_json::from_str(text).context("it is not a JSON object");
    }
    let signs = text
        .matches(['[', '{', '(', '!', '?'])
        .count()
        .max(text.split(['"', '\n']).map(str::len).max().unwrap_or(0) / 8);
    ensure!(signs <= MOST_SIGNS, "it has too many brackets or too long a line for HCL; write it as JSON");
    let body = hcl::edit::parser::parse_body(text)
        .map_err(|error| anyhow!("line {} is not HCL: {}", error.location().line(), error.message()))?;
    let value = |structure| {
        let hcl::Structure::Attribute(attribute) = structure else { bail!("it has a block; write NAME = VALUE") };
        let value = attribute.expr.evaluate(&Context::new()).ok();
        let value = value.with_context(|| format!("{} is not a plain value; put text in quotes", attribute.key()))?;
        Ok((attribute.key().to_owned(), serde_json::to_value(value)?))
    };
    hcl::Body::from(body).into_iter().map(value).collect()
}

/// The value as one of the type of `like`, as far as HCL would convert it.
fn converted(value: Value, like: &Value) -> Option<Value> {
    let text = |value| converted(value, &Value::Null);
    match (like, value) {
        (Value::Bool(_), value @ Value::Bool(_)) => Some(value),
        (Value::Bool(_), Value::String(text)) => text.trim().parse::<bool>().ok().map(Value::from),
        (Value::Number(_), Value::Number(number)) => number.as_u64().map(Value::from),
        (Value::Number(_), Value::String(text)) => text.trim().parse::<u64>().ok().map(Value::from),
        (Value::Array(_), Value::Array(items)) => items.into_iter().map(text).collect(),
        (Value::Object(_), Value::Object(map)) => {
            map.into_iter().map(|(key, value)| Some((key, text(value)?))).collect()
        }
        (Value::String(_) | Value::Null, value @ Value::String(_)) => Some(value),
        (Value::String(_) | Value::Null, value @ (Value::Bool(_) | Value::Number(_))) => Some(value.to_string().into()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::consul::{Entry, Stored};

    fn assigned(assignments: &[&str]) -> Result<Variables> {
        let mut variables = Variables::default();
        assignments.iter().try_for_each(|assignment| variables.assign(assignment)).map(|()| variables)
    }

    fn read(text: impl AsRef<[u8]>) -> Result<Variables> {
        let (file, mut variables) = (tempfile::NamedTempFile::new()?, Variables::default());
        std::fs::write(&file, text)?;
        variables.read(file.path()).map(|()| variables)
    }

    #[test]
    fn flags_and_files_of_either_syntax_give_the_same_values() {
        let flags =
            ["steer=false", "port= 6379", "revision=${a}=b", "redis_config=[\"save 60 1\",]", "agent_env={A=1}"];
        let hcl = "\u{feff}# ours\r\ncount = 6\r\nsteer = \"false\"\r\nport = 6379\r\nrevision = \"$${a}=b\"\r\n\
                   redis_config = [\r\n  \"save 60 1\",\r\n]\r\nagent_env = { A = 1 }";
        let json =
            r#" {"steer":false,"port":"6379","revision":"${a}=b","redis_config":["save 60 1"],"agent_env":{"A":"1"}}"#;
        let expected = assigned(&flags).unwrap();
        assert_eq!(
            (expected.flag("steer"), expected.number("port"), expected.text("revision")),
            (false, 6379, "${a}=b")
        );
        assert_eq!([read(hcl).unwrap(), read(json).unwrap()], [expected.clone(), expected]);
    }

    /// Add to this, and never edit it: a release has stored it.
    #[test]
    fn what_up_has_stored_opens_whole() {
        let value =
            br#"{"version":1,"variables":{"agent_env":{"A":"1"},"port":6379,"secrets":["redis_conf"],"steer":false}}"#;
        let entry =
            Entry { key: String::new(), value: value.to_vec(), create_index: 1, modify_index: 1, session: None };
        let expected = assigned(&["agent_env={A=1}", "port=6379", "secrets=[\"redis_conf\"]", "steer=false"]).unwrap();
        assert_eq!(Stored::<Variables>::of(Some(&entry)).get(), Some(&expected));
    }

    #[test]
    fn a_mistake_is_named_and_its_value_is_not_repeated() {
        for (assignment, cause) in [
            ("hunter2", "takes NAME=VALUE"),
            ("redis_memory=hunter2", "the nearest is redis_memory_mb"),
            ("count=6", "--primaries"),
            ("redis_memory_mb=1GB", "must be a whole number"),
            ("insecure=yes", "must be true or false"),
            ("redis_config=requirepass hunter2", "must be a list"),
        ] {
            let said = format!("{:#}", assigned(&[assignment]).unwrap_err());
            assert!(said.contains(cause) && !said.contains("hunter2"), "{said}");
        }
        for (text, cause) in [
            ("driver = docker\n".to_owned(), "put text in quotes"),
            ("port = 1\nrevision = \"hunter2\n".to_owned(), "is not HCL"),
            ("{ \"port\": hunter2 }".to_owned(), "not a JSON object"),
            (format!("port = {}", "[".repeat(30_000)), "too many brackets"),
            (format!("port = {}1", "-".repeat(30_000)), "too long a line"),
            ("#".repeat(LARGEST + 1), "more than 65536 bytes"),
        ] {
            let said = format!("{:#}", read(text).unwrap_err());
            assert!(said.contains(cause) && !said.contains("hunter2"), "{said}");
        }
    }
}
