//! One connection to one node. It never reconnects or retries: whoever checked the node knows whom they talk to.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::future::try_join_all;
use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::{AsyncConnectionConfig, Cmd, FromRedisValue, Pipeline, RedisConnectionInfo, Value};
use rustls::pki_types::ServerName;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{Caller, Error, Fault, Term};
use crate::credentials::{Chain, Secret, Tls, tls_cause};
use crate::environment::{self, Socket};
use crate::lease::Lease;
use crate::model::{Address, ClusterName, Timestamp};

const TIMEOUT: Duration = Duration::from_secs(2);
/// Any user may say this, even to a busy server. The answer is one line, and adds nothing to the ACL log.
const GREETING: &[u8] = b"HELLO 0\r\n";
/// How the servers answer it: as it is, with `HELLO` renamed away, and while they are busy or ask for a login first.
const GREETED: [&str; 7] =
    ["-NOPROTO ", "-ERR unknown command", "-NOAUTH ", "-NOPERM ", "-BUSY ", "-LOADING ", "-MASTERDOWN "];
const LONGEST_GREETING: u64 = 4_096;

type Stream = Either<Socket, Box<TlsStream<Socket>>>;

/// How to log in to any node of the cluster.
#[derive(Clone, Default)]
pub struct Settings {
    pub username: Option<String>,
    pub password_file: Option<PathBuf>,
    pub tls: Option<Tls>,
}

/// Opens connections.
#[derive(Clone)]
pub struct Connector {
    pub(super) settings: Arc<Settings>,
    /// Passwords to try after that of the file. Clones share them.
    pub(super) fallbacks: watch::Sender<Vec<Secret>>,
    caller: Caller,
    lease: Option<(Term, Lease)>,
    timeout: Duration,
}

impl Connector {
    pub fn new(settings: Settings, caller: Caller) -> Self {
        Self {
            settings: Arc::new(settings),
            fallbacks: watch::Sender::default(),
            caller,
            lease: None,
            timeout: TIMEOUT,
        }
    }

    pub fn cluster(&self) -> Option<&ClusterName> {
        self.caller.cluster()
    }

    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    fn term(&self) -> Option<Term> {
        self.lease.as_ref().map(|(term, _)| *term)
    }

    fn named(&self, caller: impl FnOnce(ClusterName) -> Caller) -> Self {
        Self { caller: self.cluster().cloned().map_or(Caller::Unnamed, caller), ..self.clone() }
    }

    /// A leader's connector. Its connections close those of earlier leaders, and send nothing once `lease` has ended.
    pub fn for_leader(&self, term: Term, lease: Lease) -> Self {
        Self { lease: Some((term, lease)), ..self.named(|cluster| Caller::Leader(cluster, term)) }
    }

    /// The same leader's, for moves. It does not connect to a node that is being failed over.
    pub fn for_moves(&self) -> Self {
        self.term().map_or_else(|| self.clone(), |term| self.named(|cluster| Caller::Mover(cluster, term)))
    }

    /// For one failover. Its connections close those of moves, and keep other failovers off the node. One that is
    /// for a failover already stays for that one.
    pub fn for_failover(&self) -> Self {
        match self.caller {
            Caller::Failover(..) => self.clone(),
            _ => self.named(|cluster| Caller::Failover(cluster, fastrand::u32(..))),
        }
    }

    /// For the connections on which a backup holds writes. It connects to no node that a move or a failover is using.
    pub fn for_backup(&self) -> Self {
        self.named(Caller::Backup)
    }

    /// For reading other agents' nodes, under no lease.
    pub fn for_visit(&self) -> Self {
        Self { lease: None, ..self.named(Caller::Visitor) }
    }

    /// A connector that gives up sooner or later than after two seconds, as do its connections.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, ..self.clone() }
    }

    /// When the client certificate expires.
    pub fn certificate_expiry(&self) -> Option<Timestamp> {
        self.settings.tls.as_ref()?.expiry()
    }

    /// Connects, logs in, and settles who goes first at the node.
    pub async fn connect(&self, address: &Address) -> Result<Connection, Error> {
        let connection = self.log_in(address).await?;
        connection.take_precedence(&self.caller, self.term()).await?;
        Ok(connection)
    }

    /// A connection to the same process that can take the place of `old`, which lists the others for it.
    pub async fn connect_in_place_of(&self, old: &Connection) -> Result<Connection, Error> {
        let new = self.connect_one_beside(old).await?;
        old.take_precedence(&self.caller, self.term()).await.map(|()| new)
    }

    /// Like [`Self::connect_beside`].
    pub async fn connect_one_beside(&self, first: &Connection) -> Result<Connection, Error> {
        let second = self.log_in(first.address()).await?;
        first.cluster_state().await.map(|_| second)
    }

    /// Opens more connections to the node of `first`. Whoever has taken precedence there has closed that one.
    pub async fn connect_beside(&self, first: &Connection, count: usize) -> Result<Vec<Connection>, Error> {
        let more = try_join_all((0..count).map(|_| self.log_in(first.address()))).await?;
        if count > 0 {
            first.cluster_state().await?;
        }
        Ok(more)
    }

    pub(super) async fn open(&self, address: &Address) -> Result<Connection, Error> {
        let opening = async {
            let (stream, endpoint) = self.dial(address).await?;
            self.start(stream, address, endpoint).await
        };
        open_within(self.timeout, address, opening).await
    }

    /// The certificates that a node presents now, if this connector trusts them.
    pub async fn presented(&self, address: &Address) -> Option<Chain> {
        let (Either::Right(stream), _) = open_within(self.timeout, address, self.dial(address)).await.ok()? else {
            return None;
        };
        Chain::new(stream.get_ref().1.peer_certificates()?.to_vec())
    }

    /// A stream to a server that has not turned us away.
    pub(super) async fn dial(&self, address: &Address) -> Result<(Stream, SocketAddr), Fault> {
        let (socket, endpoint) = environment::dial(address).await.map_err(io_fault)?;
        let mut stream = match &self.settings.tls {
            None => Either::Left(socket),
            Some(tls) => {
                let name = ServerName::try_from(tls.server_name().unwrap_or(&address.host).to_owned())
                    .map_err(|error| Fault::Tls(error.to_string()))?;
                let connector = TlsConnector::from(tls.config().map_err(Fault::TlsFile)?);
                Either::Right(Box::new(connector.connect(name, socket).await.map_err(io_fault)?))
            }
        };
        greet(&mut stream).await?;
        Ok((stream, endpoint))
    }

    pub(super) async fn start<S>(&self, stream: S, address: &Address, endpoint: SocketAddr) -> Result<Connection, Fault>
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let info = RedisConnectionInfo::default().set_skip_set_lib_name();
        let config = AsyncConnectionConfig::new().set_response_timeout(None);
        let (inner, driver) = MultiplexedConnection::new_with_config(&info, stream, config).await?;
        let closed = CancellationToken::new();
        let ending = closed.clone();
        environment::spawn(async move {
            ending.run_until_cancelled(driver).await;
            ending.cancel();
        });
        let (address, longest_reply) = (address.clone(), AtomicUsize::new(0));
        let shared = Shared { address, endpoint, longest_reply, _close: closed.clone().drop_guard(), closed };
        Ok(Connection {
            inner,
            shared: Arc::new(shared),
            lease: self.lease.clone().map(|(_, lease)| lease),
            deadline: None,
            timeout: self.timeout,
            brackets: None,
            password: None,
        })
    }
}

/// A server that turns us away says why and hangs up: because of our certificate under TLS 1.3, of `maxclients` or of
/// protected mode. redis-rs would report only that the connection closed, so the first exchange is our own.
async fn greet(stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> Result<(), Fault> {
    stream.write_all(GREETING).await.ok();
    let mut line = Vec::new();
    BufReader::new(stream.take(LONGEST_GREETING)).read_until(b'\n', &mut line).await.map_err(io_fault)?;
    match redis::parse_redis_value(&line).and_then(Value::extract_error).map_err(Fault::from) {
        Err(fault @ (Fault::ClientLimit | Fault::Protected)) => Err(fault),
        _ if line.is_empty() => Err(Fault::Broken("the server closed it".into())),
        // Nothing else that has taken a node's port is sent the password.
        _ if GREETED.iter().any(|start| line.starts_with(start.as_bytes())) => Ok(()),
        _ => Err(Fault::Broken("what answers there is not Redis".into())),
    }
}

/// Bounds the opening of a connection, and has its failure name the address.
pub(super) async fn open_within<T>(
    limit: Duration,
    address: &Address,
    opening: impl Future<Output = Result<T, Fault>>,
) -> Result<T, Error> {
    timeout(limit, opening)
        .await
        .unwrap_or(Err(Fault::TimedOut))
        .map_err(|fault| Error { address: address.clone(), fault })
}

pub(super) fn io_fault(error: std::io::Error) -> Fault {
    match (error.kind(), tls_cause(&error)) {
        (ErrorKind::ConnectionRefused, _) => Fault::Refused,
        (_, Some(cause)) => Fault::Tls(cause),
        _ => Fault::Broken(error.to_string()),
    }
}

/// A pipeline of these commands.
pub(super) fn pipe(commands: impl IntoIterator<Item = Cmd>) -> Pipeline {
    let commands = commands.into_iter();
    let mut pipeline = Pipeline::with_capacity(commands.size_hint().0);
    commands.for_each(|command| _ = pipeline.add_command(command));
    pipeline
}

/// An open connection. Clones share it, and it closes when the last is dropped.
#[derive(Clone)]
pub struct Connection {
    inner: MultiplexedConnection,
    shared: Arc<Shared>,
    lease: Option<Lease>,
    /// After this it sends nothing.
    deadline: Option<Instant>,
    timeout: Duration,
    /// Commands that go before and after each pipeline, in the same write.
    brackets: Option<Arc<[Cmd; 2]>>,
    /// The one that it has logged in with.
    pub(super) password: Option<Secret>,
}

struct Shared {
    address: Address,
    endpoint: SocketAddr,
    longest_reply: AtomicUsize,
    closed: CancellationToken,
    _close: DropGuard,
}

impl Connection {
    pub fn address(&self) -> &Address {
        &self.shared.address
    }

    /// The address as it was resolved.
    pub fn endpoint(&self) -> SocketAddr {
        self.shared.endpoint
    }

    /// The length of the longest text that it has been sent. redis-rs keeps that much memory until it is closed.
    pub fn longest_reply(&self) -> usize {
        self.shared.longest_reply.load(Relaxed)
    }

    /// The same connection, waiting this long for each reply.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, ..self.clone() }
    }

    /// The same connection, for a command that is safe only until `deadline`. The process may stall at any moment, so
    /// that is checked as the command is sent.
    pub fn until(&self, deadline: Instant) -> Self {
        Self { deadline: Some(deadline), ..self.clone() }
    }

    /// The same connection, for finishing what must not be left half done when the lease ends.
    pub fn unleased(&self) -> Self {
        Self { lease: None, ..self.clone() }
    }

    pub(super) fn with_brackets(&self, before: Cmd, after: Cmd) -> Self {
        Self { brackets: Some(Arc::new([before, after])), ..self.clone() }
    }

    pub(super) async fn confirm_lease(&self) -> bool {
        let Some(lease) = &self.lease else { return false };
        lease.confirm().await
    }

    pub fn is_closed(&self) -> bool {
        self.shared.closed.is_cancelled()
    }

    /// Returns as soon as either side has closed the connection.
    pub async fn closed(&self) {
        self.shared.closed.cancelled().await;
    }

    pub(super) fn error(&self, fault: impl Into<Fault>) -> Error {
        Error { address: self.address().clone(), fault: fault.into() }
    }

    /// Sends one command.
    pub(super) async fn call<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, Error> {
        self.decode(self.exchange(self.inner.clone().req_packed_command(command)).await?)
    }

    /// Sends commands in one write. Pass each reply to [`Self::decode`], which tells if it is an error.
    pub(super) async fn pipeline(&self, commands: &Pipeline) -> Result<Vec<Value>, Error> {
        if commands.is_empty() {
            return Ok(Vec::new());
        }
        let Some([before, after]) = self.brackets.as_deref() else { return self.send(commands).await };
        let all = pipe([before].into_iter().chain(commands.cmd_iter()).chain([after]).cloned());
        let mut replies = self.send(&all).await?.into_iter();
        replies.next().into_iter().chain(replies.next_back()).try_for_each(|reply| self.decode::<()>(reply))?;
        Ok(replies.collect())
    }

    async fn send(&self, commands: &Pipeline) -> Result<Vec<Value>, Error> {
        self.exchange(self.inner.clone().req_packed_commands(commands, 0, commands.len())).await
    }

    /// Sends commands in one write, and fails if any of them does.
    pub(super) async fn all(&self, commands: &Pipeline) -> Result<(), Error> {
        self.pipeline(commands).await?.into_iter().try_for_each(|reply| self.decode(reply))
    }

    pub(super) fn decode<T: FromRedisValue>(&self, reply: Value) -> Result<T, Error> {
        if let Value::BulkString(text) = &reply {
            self.shared.longest_reply.fetch_max(text.len(), Relaxed);
        }
        let reply = reply.extract_error().map_err(|error| self.error(error))?;
        T::from_redis_value(reply).map_err(|error| self.error(Fault::Unreadable(error.to_string())))
    }

    async fn exchange<T>(&self, request: impl Future<Output = redis::RedisResult<T>>) -> Result<T, Error> {
        if self.lease.as_ref().is_some_and(|lease| !lease.is_valid()) {
            return Err(self.error(Fault::LeaseEnded));
        } else if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return Err(self.error(Fault::TooLate));
        }
        let reply = timeout(self.timeout, request).await.map_err(|_| self.error(Fault::TimedOut))?;
        reply.map_err(|error| self.error(error))
    }
}
