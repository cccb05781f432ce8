//! Gets a node's RDB file as a replica would, without the stream of writes that follows it.

use std::time::Duration;

use redis::{Cmd, Value};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::time::timeout;

use super::connection::{Stream, io_fault, open_within};
use super::{Connector, Error, Fault};
use crate::model::{Address, Flavor, Version};

/// Redis's default `repl-timeout`. A server that is preparing a snapshot sends a newline every second.
const SILENCE: Duration = Duration::from_secs(60);
const HANDSHAKE: Duration = Duration::from_secs(5);
const LONGEST_LINE: usize = 4_096;
const CHUNK: usize = 64 << 10;
const MARK_LENGTH: usize = 40;

/// A connection on which one snapshot is asked for and read.
pub struct SnapshotFeed {
    address: Address,
    stream: BufReader<Stream>,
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
        let opening = async {
            let stream = BufReader::with_capacity(CHUNK, self.dial(address).await?.0);
            let mut feed = SnapshotFeed { address: address.clone(), stream, body: None };
            if let Some((user, password)) = self.login()? {
                feed.call(redis::cmd("AUTH").arg(user).arg(password.expose())).await?;
            }
            let diskless = (route == Route::AsConfigured).then_some(("capa", "eof"));
            feed.call(redis::cmd("REPLCONF").arg(diskless).arg(("rdb-only", 1))).await?;
            // Valkey 9 writes its own format only for a replica that says it can read it.
            if version.flavor == Flavor::Valkey && version.major >= 9 {
                let Version { major, minor, patch, .. } = version;
                feed.call(redis::cmd("REPLCONF").arg("version").arg(format!("{major}.{minor}.{patch}"))).await?;
            }
            Ok(feed)
        };
        open_within(HANDSHAKE, address, opening).await
    }
}

impl SnapshotFeed {
    /// Asks for the snapshot. Its instant is no earlier than this call, and no later than the end of [`Self::begun`].
    pub async fn ask(&mut self) -> Result<(), Error> {
        self.send(redis::cmd("PSYNC").arg(("?", -1))).await.map_err(|fault| self.error(fault))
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
                let part = self.read(Vec::new(), left).await?;
                let rest = Body::Counted(left - part.len() as u64);
                (Some(part), rest)
            }
            Body::Marked { mark, tail } => {
                let mut part = self.read(tail, u64::MAX).await?;
                let tail = part.split_off(part.len().saturating_sub(MARK_LENGTH));
                (Some(part), if tail == mark { Body::Counted(0) } else { Body::Marked { mark, tail } })
            }
        };
        self.body = Some(rest);
        Ok(part)
    }

    async fn header(&mut self) -> Result<Body, Fault> {
        let line = self.line().await?;
        let text = String::from_utf8_lossy(line.trim_ascii_end());
        match (text.strip_prefix("$EOF:"), text.strip_prefix('$').and_then(|length| length.parse().ok())) {
            (Some(mark), _) if mark.len() == MARK_LENGTH => Ok(Body::Marked { mark: mark.into(), tail: Vec::new() }),
            (_, Some(length)) => Ok(Body::Counted(length)),
            _ => Err(Fault::Unreadable(format!("the snapshot starts with {text:.100?}"))),
        }
    }

    /// Adds at least one byte to `buffer`, and at most `most`.
    async fn read(&mut self, mut buffer: Vec<u8>, most: u64) -> Result<Vec<u8>, Fault> {
        let arrived = self.arrived().await?;
        let count = arrived.len().min(usize::try_from(most).unwrap_or(usize::MAX));
        buffer.extend_from_slice(&arrived[..count]);
        self.stream.consume(count);
        Ok(buffer)
    }

    /// At least one byte that has not been consumed.
    async fn arrived(&mut self) -> Result<&[u8], Fault> {
        let mut fill = async || timeout(SILENCE, self.stream.fill_buf()).await.map(|read| read.map(<[u8]>::len));
        if let Err(error) = fill().await.map_err(|_| Fault::TimedOut)? {
            // In Redis 8 the child process writes the snapshot, and the parent then closes with a TLS state that is out
            // of date. rustls reports that record before it hands over the good ones that came with it.
            if !matches!(fill().await, Ok(Ok(1..))) {
                return Err(io_fault(error));
            }
        }
        let arrived = Some(self.stream.buffer()).filter(|bytes| !bytes.is_empty());
        arrived.ok_or_else(|| Fault::Broken("the server closed it before the end of the snapshot".into()))
    }

    async fn call(&mut self, command: &Cmd) -> Result<(), Fault> {
        self.send(command).await?;
        self.reply().await.map(drop)
    }

    async fn send(&mut self, command: &Cmd) -> Result<(), Fault> {
        self.stream.write_all(&command.get_packed_command()).await.map_err(io_fault)?;
        self.stream.flush().await.map_err(io_fault)
    }

    /// A reply of one line that is no error.
    async fn reply(&mut self) -> Result<String, Fault> {
        let line = self.line().await?;
        redis::parse_redis_value(&line).and_then(Value::extract_error)?;
        Ok(String::from_utf8_lossy(&line).into_owned())
    }

    /// The next line that is not empty.
    async fn line(&mut self) -> Result<Vec<u8>, Fault> {
        let mut line = Vec::new();
        while !line.ends_with(b"\n") && line.len() < LONGEST_LINE {
            line = self.read(line, 1).await?;
            if line == b"\n" {
                line.clear();
            }
        }
        Ok(line)
    }

    fn error(&self, fault: Fault) -> Error {
        Error { address: self.address.clone(), fault }
    }
}
