//! A TCP proxy whose connections can be cut or frozen, to stand between one process and a server.

use anyhow::Result;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};

use crate::ports;
use crate::redis::Addr;

#[derive(Clone, Copy, PartialEq)]
enum Link {
    Open,
    Frozen,
    Cut,
}

/// A running proxy. Dropping it closes its port and all its connections.
pub struct Proxy {
    addr: Addr,
    link: watch::Sender<Link>,
    task: JoinHandle<()>,
}

impl Proxy {
    /// Listens on a port of its own, and forwards to `target`.
    pub async fn start(target: Addr) -> Result<Self> {
        let addr = Addr::loopback(ports::one()?);
        let listener = TcpListener::bind(addr.to_string()).await?;
        let (link, state) = watch::channel(Link::Open);
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(forward(client, target.clone(), state.clone()));
                while connections.try_join_next().is_some() {}
            }
        });
        Ok(Self { addr, link, task })
    }

    /// Where the proxy listens.
    pub fn addr(&self) -> &Addr {
        &self.addr
    }

    /// Closes every connection, and each new one as it arrives.
    pub fn cut(&self) {
        self.link.send_replace(Link::Cut);
    }

    /// Holds all bytes back and closes nothing, as a partition does. They arrive, late, after [`mend`](Self::mend).
    pub fn freeze(&self) {
        self.link.send_replace(Link::Frozen);
    }

    /// Forwards again.
    pub fn mend(&self) {
        self.link.send_replace(Link::Open);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn forward(mut client: TcpStream, target: Addr, mut link: watch::Receiver<Link>) -> Result<()> {
    let mut copy = std::pin::pin!(async {
        let mut server = TcpStream::connect(target.to_string()).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        tokio::io::copy_bidirectional(&mut client, &mut server).await?;
        Ok(())
    });
    loop {
        let state = *link.borrow_and_update();
        if state == Link::Cut {
            return Ok(());
        }
        tokio::select! {
            biased;
            changed = link.changed() => changed?,
            result = &mut copy, if state == Link::Open => return result,
        }
    }
}
