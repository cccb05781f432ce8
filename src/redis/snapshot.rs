//! Gets a node's RDB file as a replica would, without the stream of writes that follows it.

use std::time::Duration;

use redis::Value;

use super::wire::Wire;
use super::{Connector, Error, Fault};
use crate::model::{Address, Flavor, Version};

/// Redis's default `repl-timeout`. A server that is preparing a snapshot sends a newline every second.
const SILENCE: Duration = Duration::from_secs(60);
const LONGEST_PART: usize = 64 << 10;
const MARK_LENGTH: usize = 40;

/// A connection on which one snapshot is asked for and read.
pub struct SnapshotFeed {
    address: Address,
    wire: Wire,
    body: Option<Body>,
}

/// How a snapshot leaves its node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// As the node's `repl-diskless-sync` says, which may mean after `repl-diskless-sync-delay`.
    AsConfigured,
    /// The node writes it to its own disk first, in place of its dump. It begins at once.
    OverDisk,
}

/// The place in a replication stream that a snapshot is of.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Position {
    pub stream: String,
    pub offset: u64,
}

enum Body {
    /// So many bytes are left.
    Counted(u64),
    /// It ends with `mark`. `tail` has been read, and may be the start of that.
    Marked { mark: Vec<u8>, tail: Vec<u8> },
}

impl Connector {
    /// Connects to a node of this version, and does all but ask for the snapshot.
    pub async fn snapshot_feed(
        &self,
        address: &Address,
        version: Version,
        route: Route,
    ) -> Result<SnapshotFeed, Error> {
        let diskless = if route == Route::AsConfigured { " capa eof" } else { "" };
        let mut commands = vec![format!("REPLCONF{diskless} rdb-only 1")];
        // Valkey 9 writes its own format only for a replica that says it can read it.
        if version.flavor == Flavor::Valkey && version.major >= 9 {
            commands.push(format!("REPLCONF version {}.{}.{}", version.major, version.minor, version.patch));
        }
        let mut wire = self.wire(address, SILENCE, &commands).await?;
        wire.when_closed = "the server closed it before the end of the snapshot";
        Ok(SnapshotFeed { address: address.clone(), wire, body: None })
    }
}

impl SnapshotFeed {
    /// Asks for the snapshot. Its instant is no earlier than this call, and no later than the end of [`Self::begun`].
    pub async fn ask(&mut self) -> Result<(), Error> {
        self.wire.ask(&[b"PSYNC", b"?", b"-1"]).await.map_err(|fault| self.error(fault))
    }

    /// Returns once the server has fixed what the snapshot holds.
    pub async fn begun(&mut self) -> Result<Position, Error> {
        let reply = self.reply().await.map_err(|fault| self.error(fault))?;
        let position = reply.strip_prefix("+FULLRESYNC ").and_then(|rest| {
            let (stream, offset) = rest.split_once(' ')?;
            Some(Position { stream: stream.to_owned(), offset: offset.trim().parse().ok()? })
        });
        position.ok_or_else(|| self.error(Fault::Unreadable(format!("PSYNC answers {reply:.100?}"))))
    }

    /// The next part of the file, or `None` at its end.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>, Error> {
        self.read_part().await.map_err(|fault| self.error(fault))
    }

    async fn read_part(&mut self) -> Result<Option<Vec<u8>>, Fault> {
        let body = match self.body.take() {
            Some(body) => body,
            None => self.header().await?,
        };
        let (part, rest) = match body {
            Body::Counted(0) => (None, Body::Counted(0)),
            Body::Counted(left) => {
                let part = self.wire.piece(left.min(LONGEST_PART as u64) as usize).await?.to_vec();
                let rest = Body::Counted(left - part.len() as u64);
                (Some(part), rest)
            }
            Body::Marked { mark, tail } => {
                let mut part = [&tail, self.wire.piece(LONGEST_PART).await?].concat();
                let tail = part.split_off(part.len().saturating_sub(MARK_LENGTH));
                (Some(part), if tail == mark { Body::Counted(0) } else { Body::Marked { mark, tail } })
            }
        };
        self.body = Some(rest);
        Ok(part)
    }

    async fn header(&mut self) -> Result<Body, Fault> {
        let text = String::from_utf8_lossy(self.wire.line().await?.trim_ascii_end());
        match (text.strip_prefix("$EOF:"), text.strip_prefix('$').and_then(|length| length.parse().ok())) {
            (Some(mark), _) if mark.len() == MARK_LENGTH => Ok(Body::Marked { mark: mark.into(), tail: Vec::new() }),
            (_, Some(length)) => Ok(Body::Counted(length)),
            _ => Err(Fault::Unreadable(format!("the snapshot starts with {text:.100?}"))),
        }
    }

    /// A reply of one line that is no error.
    async fn reply(&mut self) -> Result<String, Fault> {
        let line = self.wire.line().await?;
        redis::parse_redis_value(line).and_then(Value::extract_error)?;
        Ok(String::from_utf8_lossy(line).into_owned())
    }

    fn error(&self, fault: Fault) -> Error {
        Error { address: self.address.clone(), fault }
    }
}
