//! All that an agent takes from its machine but timers: connections and tasks. In the simulator a model stands in
//! for them, for Consul and for the wall clock, and the rest of the agent is the code that ships.

use std::io;
use std::net::SocketAddr;

use tokio::net::TcpStream;
use tokio::task::JoinHandle;

use crate::model::Address;

#[cfg(not(test))]
pub type Socket = TcpStream;
#[cfg(test)]
pub type Socket = tokio_util::either::Either<TcpStream, tokio::io::DuplexStream>;

/// Opens a connection, and gives the address as it was resolved.
pub async fn dial(address: &Address) -> io::Result<(Socket, SocketAddr)> {
    #[cfg(test)]
    if let Some(process) = simulated::process() {
        return process.dial(address).await.map(|(stream, endpoint)| (Socket::Right(stream), endpoint));
    }
    let socket = TcpStream::connect((address.host.as_str(), address.port)).await?;
    socket.set_nodelay(true)?;
    let endpoint = socket.peer_addr()?;
    #[cfg(test)]
    let socket = Socket::Left(socket);
    Ok((socket, endpoint))
}

/// Starts a task, which freezes and dies with the agent's others.
pub fn spawn<T: Send + 'static>(task: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
    #[cfg(test)]
    if let Some(process) = simulated::process() {
        return simulated::spawn(process, task);
    }
    tokio::spawn(task)
}

#[cfg(test)]
pub mod simulated {
    //! What the simulator gives an agent in place of a machine.

    use std::cell::RefCell;
    use std::io;
    use std::net::SocketAddr;
    use std::sync::Arc;
    use std::task::{Poll, Waker};

    use futures::future::{BoxFuture, poll_fn};
    use tokio::io::DuplexStream;
    use tokio::task::{AbortHandle, JoinHandle};

    use crate::model::{Address, Plan, Snapshot, Step, Timestamp};

    /// A request to Consul, below `/v1/`.
    pub struct Request {
        pub is_read: bool,
        pub path: String,
        pub query: Vec<(String, String)>,
        pub body: Vec<u8>,
    }

    pub struct Response {
        pub status: u16,
        pub index: u64,
        pub body: Vec<u8>,
    }

    /// One agent's process.
    pub trait Process: Send + Sync {
        fn dial(&self, address: &Address) -> BoxFuture<'static, io::Result<(DuplexStream, SocketAddr)>>;
        fn ask_consul(&self, request: Request) -> BoxFuture<'static, Response>;
        fn now(&self) -> Timestamp;
        /// Whether its tasks may run. If not, the waker is woken once they may.
        fn runs(&self, waker: &Waker) -> bool;
        /// Takes a task that is to end with the process.
        fn owns(&self, task: AbortHandle);
        /// It begins to read the nodes.
        fn looks(&self);
        /// It has read them. A sabotage lies to it here.
        fn has_seen(&self, snapshot: &mut Snapshot);
        /// As the leader, it is about to act on this plan.
        fn has_planned(&self, snapshot: &Snapshot, plan: &mut Plan);
        /// It is about to take this step without the leader.
        fn acts_alone(&self, snapshot: &Snapshot, step: &Step);
    }

    thread_local! {
        static RUNNING: RefCell<Option<Arc<dyn Process>>> = const { RefCell::new(None) };
    }

    /// The process whose task is running, if that is a simulated one.
    pub fn process() -> Option<Arc<dyn Process>> {
        RUNNING.with_borrow(Clone::clone)
    }

    /// Runs `task` as part of `process`.
    pub fn within<T>(process: Arc<dyn Process>, task: impl Future<Output = T>) -> impl Future<Output = T> {
        let mut task = Box::pin(task);
        poll_fn(move |context| {
            if !process.runs(context.waker()) {
                return Poll::Pending;
            }
            RUNNING.set(Some(process.clone()));
            let polled = task.as_mut().poll(context);
            RUNNING.set(None);
            polled
        })
    }

    pub(super) fn spawn<T: Send + 'static>(
        process: Arc<dyn Process>,
        task: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        let handle = tokio::spawn(within(process.clone(), task));
        process.owns(handle.abort_handle());
        handle
    }
}
