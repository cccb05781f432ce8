//! RESP: reads commands, runs them on the model, and writes the replies.

use std::time::Duration;

use smallvec::SmallVec;

use super::address::{At, port_of};
use super::clients::ClientId;
use super::commands::{Mark, Reply, require};
use super::info::KEY_BYTES;
use super::network::Network;
use super::server::{Id, Import, Life, Order, holds};
use crate::model::{Address, NodeId, SlotSet};

pub type Words<'a> = SmallVec<[&'a str; 6]>;

pub enum Outcome {
    Done,
    /// It writes, and the server's writes are held. It is to be run again.
    Held,
    /// It has blocked the server for so long.
    DoneAfter(Duration),
}

impl Outcome {
    pub fn refusal(error: &str, output: &mut String) -> Self {
        output.extend(["-", error, "\r\n"]);
        Self::Done
    }
}

enum Value {
    Status(&'static str),
    Number(u64),
    Text(String),
    Nil,
    List(Vec<Value>),
    Error(String),
}

impl From<Reply> for Value {
    fn from(reply: Reply) -> Self {
        reply.map_or_else(|error| Self::Error(format!("ERR {error}")), |()| Self::Status("OK"))
    }
}

impl Value {
    fn write(&self, output: &mut String) {
        let mut digits = itoa::Buffer::new();
        match self {
            Self::Status(status) => output.extend(["+", status, "\r\n"]),
            Self::Number(number) => output.extend([":", digits.format(*number), "\r\n"]),
            Self::Text(text) => output.extend(["$", digits.format(text.len()), "\r\n", text, "\r\n"]),
            Self::Nil => *output += "$-1\r\n",
            Self::Error(error) => output.extend(["-", error, "\r\n"]),
            Self::List(values) => {
                output.extend(["*", digits.format(values.len()), "\r\n"]);
                values.iter().for_each(|value| value.write(output));
            }
        }
    }
}

/// The whole commands at the start of `input`, and how many bytes they take.
pub fn split(input: &str) -> (Vec<Words<'_>>, usize) {
    fn length(input: &str) -> Option<(usize, &str)> {
        let end = input.bytes().position(|byte| byte == b'\r')?;
        Some((input[1..end].parse().ok()?, input.get(end + 2..)?))
    }
    fn command(input: &str) -> Option<(Words<'_>, &str)> {
        if !input.starts_with('*') {
            return input.split_once("\r\n").map(|(line, rest)| (line.split(' ').collect(), rest));
        }
        let ((count, mut rest), mut words) = (length(input)?, Words::new());
        for _ in 0..count {
            let (bytes, word) = length(rest)?;
            rest = word.get(bytes + 2..)?;
            words.push(&word[..bytes]);
        }
        Some((words, rest))
    }
    let (mut commands, mut rest) = (Vec::new(), input);
    while let Some((words, after)) = command(rest) {
        commands.push(words);
        rest = after;
    }
    (commands, input.len() - rest.len())
}

/// It can change keys, slots, roles or who takes writes. The agent's tries of its rights, with `-`, cannot.
pub fn is_change(words: &[&str]) -> bool {
    let is_changing = match words {
        ["CLUSTER", "INFO" | "NODES" | "COUNTKEYSINSLOT" | "GETKEYSINSLOT", ..]
        | ["CLUSTER", "MIGRATION", "STATUS", ..] => false,
        ["CLUSTER" | "MIGRATE" | "UNLINK" | "FLUSHALL" | "BGSAVE", ..] | ["CLIENT", "PAUSE" | "UNPAUSE", ..] => true,
        _ => false,
    };
    is_changing && !words.contains(&"-")
}

fn id(text: &str) -> Id {
    text.parse::<NodeId>().unwrap().into()
}

fn slots(words: &[&str]) -> SlotSet {
    words.iter().map(|slot| slot.parse::<u16>().unwrap()).collect()
}

/// A key goes by its number.
fn key(name: &str) -> usize {
    name.parse().unwrap()
}

impl Network {
    /// Runs one command of a client, and appends the reply.
    pub fn run(&mut self, client: ClientId, words: &[&str], output: &mut String) -> Outcome {
        let (now, own) = (self.now, self.clients.get_mut(&client).unwrap());
        own.last_command_at = now;
        let (at, mut outcome) = (own.server, Outcome::Done);
        let value = match (words, &mut own.queue) {
            (["MULTI"], queue) => {
                *queue = Some(Vec::new());
                Value::Status("OK")
            }
            (["EXEC"], queue) => {
                let (queue, watched) = (queue.take().unwrap_or_default(), own.watched.take());
                if queue.iter().any(|words| words == &["WATCH"]) {
                    Value::Error("EXECABORT Transaction discarded because of previous errors.".into())
                } else if watched.is_some_and(|(key, value)| self[at].keys[key] != value) {
                    Value::Nil
                } else {
                    let run = |words: &Vec<String>| {
                        self.call(client, at, &words.iter().map(String::as_str).collect::<Words>())
                    };
                    Value::List(queue.iter().map(run).collect())
                }
            }
            (_, Some(queue)) => {
                queue.push(words.iter().map(|word| (*word).to_owned()).collect());
                Value::Status("QUEUED")
            }
            (["MIGRATE" | "UNLINK" | "FLUSHALL", ..], _)
                if is_change(words) && self.servers[at].holds_writes_until > now =>
            {
                return Outcome::Held;
            }
            (["MIGRATE", host, port, _, _, timeout, "REPLACE", "KEYS", keys @ ..], _) => {
                let target = port_of(&Address { host: (*host).to_owned(), port: port.parse().unwrap() });
                let timeout = Duration::from_millis(timeout.parse().unwrap());
                self.send_keys(at, self.listener(target), keys, timeout).unwrap_or_else(|| {
                    outcome = Outcome::DoneAfter(timeout);
                    Value::Error("IOERR error or timeout reading to target instance".into())
                })
            }
            _ => self.call(client, at, words),
        };
        value.write(output);
        outcome
    }

    /// `None` if the target does not answer in time.
    fn send_keys(&mut self, from: At, to: Option<At>, names: &[&str], timeout: Duration) -> Option<Value> {
        let keys: Vec<_> = names.iter().map(|name| key(name)).filter(|&key| self[from].keys[key] > 0).collect();
        if keys.is_empty() {
            return Some(Value::Status("NOKEY"));
        }
        let Some(to) = to.filter(|&to| self.linked(from, to) && self[to].holds_writes_until <= self.now) else {
            if let Some(to) = to.filter(|&to| self[to].life == Life::Paused && self.parted_since(from, to).is_none()) {
                let sent: Vec<_> = keys.iter().map(|&key| (key, self[from].keys[key])).collect();
                self[to].unread.extend(sent);
            }
            // No client is served until the next command has run.
            self[from].holds_writes_until = self.now + timeout + Duration::from_millis(2);
            return None;
        };
        Some(keys.into_iter().try_for_each(|key| self.migrate(from, to, key)).into())
    }

    fn call(&mut self, client: ClientId, at: At, words: &[&str]) -> Value {
        let is_asking =
            self.clients.get_mut(&client).is_some_and(|own| std::mem::replace(&mut own.is_asking, words == ["ASKING"]));
        match *words {
            [.., "-"] | ["DEL"] => Value::Error("ERR syntax error".into()),
            ["CLUSTER", ..] => self.cluster(client, at, &words[1..]),
            ["HELLO", "2"] => Value::List(vec![Value::Text("id".into()), Value::Number(client)]),
            ["HELLO", _] => Value::Error("NOPROTO unsupported protocol version".into()),
            ["INFO"] => {
                if !self[at].is_primary() {
                    self.pull(at);
                }
                Value::Text(self.info(at))
            }
            ["INFO", "commandstats"] => {
                Value::Text(format!("cmdstat_restore-asking:calls={},failed_calls=0\r\n", self[at].received))
            }
            ["CLIENT", "LIST", ..] => Value::Text(self.client_list(at)),
            ["CONFIG", "GET", name] => {
                let value = (name == "cluster-node-timeout").then_some(self.node_timeout.as_millis());
                let value = value.or((name == "timeout").then_some(0)).unwrap_or(10);
                let is_known = name.starts_with("cluster-") || ["timeout", "repl-ping-replica-period"].contains(&name);
                Value::List(
                    [name.to_owned(), value.to_string()].into_iter().filter(|_| is_known).map(Value::Text).collect(),
                )
            }
            ["ACL", "LIST"] => Value::List(vec![Value::Text("user default on nopass ~* +@all".into())]),
            ["MEMORY", "USAGE", name] | ["UNLINK", name] | ["WATCH", name]
                if let Some(error) = self.redirect(at, key(name), is_asking) =>
            {
                Value::Error(error.into())
            }
            ["MEMORY", "USAGE", name] if self[at].keys[key(name)] > 0 => Value::Number(KEY_BYTES as u64),
            ["MEMORY", "USAGE", _] => Value::Nil,
            _ => self.change(client, at, words).into(),
        }
    }

    /// Why a server does not serve a key itself.
    fn redirect(&self, at: At, key: usize, is_asking: bool) -> Option<&'static str> {
        let server = &self[at];
        match holds(server.slots(), key) {
            _ if !server.state_ok(self.settings, self.now) => Some("CLUSTERDOWN The cluster is down"),
            true if server.is_migrating(key) && server.keys[key] == 0 => Some("ASK 0 10.0.0.0:6379"),
            false if !(is_asking && server.serves(key)) => Some("MOVED 0 10.0.0.0:6379"),
            _ => None,
        }
    }

    fn change(&mut self, client: ClientId, at: At, words: &[&str]) -> Reply {
        match *words {
            ["ASKING"] | ["CLIENT", "KILL", "TYPE", "pubsub"] => {}
            ["CLIENT", "SETNAME", name] => name.clone_into(&mut self.clients.get_mut(&client).unwrap().name),
            ["CLIENT", "KILL", "ID", id, ..] => self.close(id.parse().unwrap()),
            ["CLIENT", "PAUSE", millis, "WRITE"] => {
                let until = self.now + Duration::from_millis(millis.parse().unwrap());
                self[at].holds_writes_until = self[at].holds_writes_until.max(until);
            }
            ["CLIENT", "UNPAUSE"] => self[at].holds_writes_until = self.now,
            ["WATCH", name] => {
                self.clients.get_mut(&client).unwrap().watched = Some((key(name), self[at].keys[key(name)]))
            }
            ["UNLINK", name] => self[at].set(key(name), 0),
            ["FLUSHALL", "ASYNC"] => {
                require(self[at].is_primary(), "it is a replica")?;
                self.flush(at);
            }
            ["BGSAVE" | "BGREWRITEAOF"] => {
                self[at].left_on_disk.fill(0);
                self[at].save();
            }
            _ => panic!("the model of Redis lacks {words:?}"),
        }
        Ok(())
    }

    fn cluster(&mut self, client: ClientId, at: At, words: &[&str]) -> Value {
        let is_atomic = self[at].version.has_atomic_migration();
        let reply = match *words {
            ["INFO"] => return Value::Text(self.cluster_info(at)),
            ["NODES"] => return Value::Text(self.cluster_nodes(at)),
            ["COUNTKEYSINSLOT", slot] => return Value::Number(self[at].keys_in(&slots(&[slot])).count() as u64),
            ["GETKEYSINSLOT", slot, most] => {
                let (slot, most) = (slots(&[slot]), most.parse().unwrap());
                return Value::List(
                    self[at].keys_in(&slot).take(most).map(|key| Value::Text(key.to_string())).collect(),
                );
            }
            ["BUMPEPOCH"] => {
                self[at].bump_epoch();
                return Value::Text(format!("BUMPED {}", self[at].own().epoch));
            }
            ["MIGRATION", "STATUS", "ALL"] if is_atomic => return self.imports(at),
            ["MIGRATION", "IMPORT", ref bounds @ ..] if is_atomic => {
                let ranges = bounds.chunks(2).map(|pair| pair[0].parse().unwrap()..=pair[1].parse::<u16>().unwrap());
                self.start_import(at, ranges.collect(), client)
            }
            ["MIGRATION", "CANCEL", "ALL"] if is_atomic => {
                self.cancel_imports(at);
                Ok(())
            }
            ["MIGRATION" | "SLOT-STATS", ..] => Err("unknown subcommand"),
            ["SETSLOT", slot, "STABLE"] => self.mark(at, &slots(&[slot]), Mark::Stable),
            ["SETSLOT", slot, "IMPORTING", peer] => self.mark(at, &slots(&[slot]), Mark::Importing(id(peer))),
            ["SETSLOT", slot, "MIGRATING", peer] => self.mark(at, &slots(&[slot]), Mark::Migrating(id(peer))),
            ["SETSLOT", slot, "NODE", peer] => self.mark(at, &slots(&[slot]), Mark::Owner(id(peer))),
            ["ADDSLOTS", ref listed @ ..] => self.add_slots(at, &slots(listed)),
            ["DELSLOTS", ref listed @ ..] => self.delete_slots(at, &slots(listed)),
            ["SET-CONFIG-EPOCH", epoch] => self.set_epoch(at, epoch.parse().unwrap()),
            ["MEET", host, port, _] => {
                self.meet(at, port_of(&Address { host: host.to_owned(), port: port.parse().unwrap() }));
                Ok(())
            }
            ["REPLICATE", primary] => self.replicate(at, id(primary)).map(|()| self[at].replication.was_told = true),
            ["FORGET", node] => self.forget(at, id(node)),
            ["RESET", "HARD"] => self.reset(at),
            ["FAILOVER"] => self.fail_over(at, Order::Plain),
            ["FAILOVER", "FORCE"] => self.fail_over(at, Order::Force),
            ["FAILOVER", "TAKEOVER"] => self.fail_over(at, Order::Takeover),
            _ => panic!("the model of Redis lacks CLUSTER {words:?}"),
        };
        reply.into()
    }

    fn imports(&mut self, at: At) -> Value {
        self.import(at);
        let fields = |import: &Import| {
            let pairs = [
                ("operation", "import".to_owned()),
                ("state", import.state.to_owned()),
                ("slots", import.slots.to_string().replace(',', " ")),
                ("retries", import.retries.to_string()),
                ("create_time", import.began.as_millis().to_string()),
            ];
            Value::List(
                pairs
                    .into_iter()
                    .flat_map(|(name, value)| [Value::Text(name.to_owned()), Value::Text(value)])
                    .collect(),
            )
        };
        Value::List(self[at].imports.iter().rev().take(4).map(fields).collect())
    }
}
