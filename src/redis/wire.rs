//! A connection whose values can be passed on piece by piece. redis-rs holds each whole, several times over, which a
//! key of a gigabyte cannot afford.

use std::time::Duration;

use redis::Value;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, timeout};

use super::connection::{io_fault, open_within};
use super::{Connector, Error, Fault};
use crate::model::Address;

/// How much is read or written at a time.
const CHUNK: usize = 128 << 10;
const LONGEST_LINE: usize = 64 << 10;
const HANDSHAKE: Duration = Duration::from_secs(5);
const NUDGE_EVERY: Duration = Duration::from_millis(100);

pub(super) trait Duplex: AsyncRead + AsyncWrite + Unpin {}
impl<S: AsyncRead + AsyncWrite + Unpin> Duplex for S {}

/// The first line of a reply.
#[derive(Debug)]
pub(super) enum Head {
    Status(String),
    Okay,
    Number(i64),
    Nil,
    /// So many bytes follow, and a line end.
    Bulk(usize),
    /// So many replies follow.
    Array(usize),
    Refusal(Box<Fault>),
}

impl Head {
    /// The fault of a reply that is not of the kind that was expected.
    pub fn unexpected(self) -> Fault {
        match self {
            Self::Refusal(fault) => *fault,
            other => Fault::Unreadable(format!("it is {other:.100?}")),
        }
    }
}

pub(super) struct Wire {
    stream: Box<dyn Duplex>,
    /// The longest that the server may neither take nor give a byte.
    patience: Duration,
    input: Vec<u8>,
    /// How much of `input` has been used.
    used: usize,
    output: Vec<u8>,
    /// What its fault says when the server hangs up.
    pub when_closed: &'static str,
}

impl Connector {
    /// Connects, logs in, and sends `commands`, whose words are parted by spaces. Each is answered by `OK`.
    pub(super) async fn wire(&self, address: &Address, patience: Duration, commands: &[String]) -> Result<Wire, Error> {
        let opening = async {
            let mut wire = Wire::new(self.dial(address).await?.0, patience);
            if let Some((user, password)) = self.login()? {
                wire.call(&[b"AUTH", user.as_bytes(), password.expose().as_bytes()]).await?;
            }
            for command in commands {
                wire.call(&command.split(' ').map(str::as_bytes).collect::<Vec<_>>()).await?;
            }
            Ok(wire)
        };
        open_within(HANDSHAKE, address, opening).await
    }
}

impl Wire {
    pub fn new(stream: impl Duplex + 'static, patience: Duration) -> Self {
        let when_closed = "the server closed it";
        Self { stream: Box::new(stream), patience, input: Vec::new(), used: 0, output: Vec::new(), when_closed }
    }

    /// Queues a whole command.
    pub fn command(&mut self, words: &[&[u8]]) {
        self.begin(words.len());
        words.iter().for_each(|word| self.word(word));
    }

    /// Queues the start of a command of so many words.
    pub fn begin(&mut self, words: usize) {
        self.length(b'*', words);
    }

    pub fn word(&mut self, word: &[u8]) {
        self.begin_word(word.len());
        self.output.extend_from_slice(word);
        self.end_word();
    }

    /// Queues the start of a word, whose bytes [`Self::add`] is then given.
    pub fn begin_word(&mut self, bytes: usize) {
        self.length(b'$', bytes);
    }

    /// Queues bytes, and sends what is queued if that is much.
    pub async fn add(&mut self, bytes: &[u8]) -> Result<(), Fault> {
        self.output.extend_from_slice(bytes);
        if self.output.len() < CHUNK { Ok(()) } else { self.send().await }
    }

    pub fn end_word(&mut self) {
        self.output.extend_from_slice(b"\r\n");
    }

    fn length(&mut self, kind: u8, length: usize) {
        self.output.push(kind);
        self.output.extend_from_slice(itoa::Buffer::new().format(length).as_bytes());
        self.end_word();
    }

    /// Sends what is queued.
    pub async fn send(&mut self) -> Result<(), Fault> {
        for piece in self.output.chunks(CHUNK) {
            let write = async { self.stream.write_all(piece).await.and(self.stream.flush().await) };
            timeout(self.patience, write).await.map_err(|_| Fault::TimedOut)?.map_err(io_fault)?;
        }
        self.output.clear();
        Ok(())
    }

    /// Sends one command, after those that are queued.
    pub async fn ask(&mut self, words: &[&[u8]]) -> Result<(), Fault> {
        self.command(words);
        self.send().await
    }

    /// Sends a command that is answered by `OK`.
    pub async fn call(&mut self, words: &[&[u8]]) -> Result<(), Fault> {
        self.ask(words).await?;
        match self.head().await? {
            Head::Okay => Ok(()),
            other => Err(other.unexpected()),
        }
    }

    pub async fn head(&mut self) -> Result<Head, Fault> {
        head(self.line().await?)
    }

    /// The next line that is not empty, with its end.
    pub async fn line(&mut self) -> Result<&[u8], Fault> {
        loop {
            let (start, rest) = (self.used, &self.input[self.used..]);
            match rest.iter().position(|byte| *byte == b'\n') {
                Some(0) => self.used += 1,
                Some(end) => {
                    self.used += end + 1;
                    return Ok(&self.input[start..self.used]);
                }
                None if rest.len() > LONGEST_LINE => return Err(Fault::Unreadable("a line has no end".into())),
                None => self.fill().await?,
            }
        }
    }

    /// Waits until a reply has begun to arrive, and meanwhile sends empty lines, which a server passes over. After a
    /// pause of writes Valkey 9 runs only the start of a pipeline, and the rest once another byte comes. So every
    /// command must have been sent whole.
    pub async fn nudge(&mut self) -> Result<(), Fault> {
        let mut start = None;
        while self.used == self.input.len() {
            let waited = start.get_or_insert_with(Instant::now).elapsed();
            match timeout(NUDGE_EVERY, self.fill()).await {
                Ok(filled) => filled?,
                Err(_) if waited >= self.patience => return Err(Fault::TimedOut),
                Err(_) => {
                    self.end_word();
                    self.send().await?;
                }
            }
        }
        Ok(())
    }

    /// The next bytes of a bulk reply: at least one, and at most `most`.
    pub async fn piece(&mut self, most: usize) -> Result<&[u8], Fault> {
        if self.used == self.input.len() {
            self.fill().await?;
        }
        let start = self.used;
        self.used += most.min(self.input.len() - start);
        Ok(&self.input[start..self.used])
    }

    /// Passes over the rest of a bulk reply of which so many bytes are left.
    pub async fn skip(&mut self, bytes: usize) -> Result<(), Fault> {
        let mut left = bytes.saturating_add(2);
        while left > 0 {
            left -= self.piece(left).await?.len();
        }
        Ok(())
    }

    /// The length of the bulk reply that follows, or `None` for a nil.
    pub async fn bulk_length(&mut self) -> Result<Option<usize>, Fault> {
        match self.head().await? {
            Head::Bulk(length) => Ok(Some(length)),
            Head::Nil => Ok(None),
            other => Err(other.unexpected()),
        }
    }

    /// A bulk reply, whole, or `None` for a nil.
    pub async fn bulk(&mut self) -> Result<Option<Vec<u8>>, Fault> {
        let Some(length) = self.bulk_length().await? else { return Ok(None) };
        let mut bytes = Vec::new();
        while bytes.len() < length {
            bytes.extend_from_slice(self.piece(length - bytes.len()).await?);
        }
        self.skip(0).await.map(|()| Some(bytes))
    }

    /// A reply that is a number, or `None` for a nil.
    pub async fn number(&mut self) -> Result<Option<i64>, Fault> {
        match self.head().await? {
            Head::Number(number) => Ok(Some(number)),
            Head::Nil => Ok(None),
            other => Err(other.unexpected()),
        }
    }

    async fn fill(&mut self) -> Result<(), Fault> {
        self.input.drain(..std::mem::take(&mut self.used));
        self.input.reserve(CHUNK);
        let mut read = async || timeout(self.patience, self.stream.read_buf(&mut self.input)).await;
        match read().await.map_err(|_| Fault::TimedOut)? {
            Ok(0) => Err(Fault::Broken(self.when_closed.into())),
            Ok(_) => Ok(()),
            // In Redis 8 the child process writes a snapshot, and the parent then closes with a TLS state that is out
            // of date. rustls reports that record before it hands over the good ones that came with it.
            Err(error) => matches!(read().await, Ok(Ok(1..))).then_some(()).ok_or_else(|| io_fault(error)),
        }
    }
}

fn head(line: &[u8]) -> Result<Head, Fault> {
    let unreadable = || Fault::Unreadable(format!("it starts with {:.100?}", String::from_utf8_lossy(line)));
    let (kind, rest) = line.trim_ascii_end().split_first().ok_or_else(unreadable)?;
    let number = || str::from_utf8(rest).ok().and_then(|text| text.parse::<i64>().ok()).ok_or_else(unreadable);
    Ok(match kind {
        b'+' if rest == b"OK" => Head::Okay,
        b'+' => Head::Status(String::from_utf8_lossy(rest).into_owned()),
        b':' => Head::Number(number()?),
        b'$' => usize::try_from(number()?).map_or(Head::Nil, Head::Bulk),
        b'*' => usize::try_from(number()?).map_or(Head::Nil, Head::Array),
        b'-' => {
            let refusal = redis::parse_redis_value(line).and_then(Value::extract_error).err().ok_or_else(unreadable)?;
            Head::Refusal(Box::new(refusal.into()))
        }
        _ => return Err(unreadable()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn replies_are_read_however_they_are_cut_up() {
        let replies =
            b"+OK\r\n:-2\r\n$-1\r\n$4\r\na\r\nb\r\n$0\r\n\r\n-BUSYKEY Target key name already exists.\r\n$9\r\nshort";
        for width in [1, 2, 7, 1_000] {
            let (near, mut far) = tokio::io::duplex(width);
            tokio::spawn(async move { far.write_all(replies).await });
            let mut wire = Wire::new(near, Duration::from_secs(60));
            assert!(matches!(wire.head().await, Ok(Head::Okay)));
            assert_eq!((wire.number().await.unwrap(), wire.number().await.unwrap()), (Some(-2), None));
            assert_eq!(wire.bulk().await.unwrap().unwrap(), b"a\r\nb");
            assert_eq!(wire.bulk().await.unwrap().unwrap(), b"");
            assert!(matches!(wire.number().await, Err(Fault::Reply { code, .. }) if code == "BUSYKEY"));
            assert!(matches!(wire.bulk().await, Err(Fault::Broken(_))));
        }
    }
}
