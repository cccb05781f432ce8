//! A TCP proxy whose connections can be cut, frozen, refused, delayed or slowed, to stand between one process and a
//! server.

use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{Instant, sleep, sleep_until};

use crate::addr::Addr;
use crate::ports;
use crate::wait::eventually;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Link {
    Open,
    Frozen,
    Cut,
    /// The port is closed, and the connections that were made go on.
    Refusing,
}

/// What a proxy does to each connection, in each direction.
#[derive(Clone, Copy, Debug, Default)]
pub struct Impairment {
    /// Every byte is held back for so long.
    pub delay: Duration,
    pub bytes_per_second: Option<u32>,
    /// It is closed once it has carried so many bytes.
    pub breaks_after: Option<usize>,
    /// Given what one read has brought from the client, an answer to send in the server's place.
    pub answer: Option<fn(&str) -> Option<&'static str>>,
    /// Given the same, whether it must wait. It is asked again and again.
    pub holds: Option<fn(&str) -> bool>,
}

/// A running proxy. Dropping it closes its port and all its connections.
#[derive(Debug)]
pub struct Proxy {
    addr: Addr,
    link: watch::Sender<Link>,
    task: JoinHandle<Result<()>>,
}

impl Proxy {
    /// Listens on a port of its own, and forwards to `target`.
    pub async fn start(target: Addr) -> Result<Self> {
        Self::delaying(target, Duration::ZERO).await
    }

    /// The same, with every byte held back for `delay` in each direction.
    pub async fn delaying(target: Addr, delay: Duration) -> Result<Self> {
        Self::with(target, Impairment { delay, ..Impairment::default() }).await
    }

    /// The same, with any impairment.
    pub async fn with(target: Addr, impairment: Impairment) -> Result<Self> {
        let addr = Addr::loopback(ports::one()?);
        let listener = TcpListener::bind(addr.to_string()).await?;
        let (link, state) = watch::channel(Link::Open);
        let task = tokio::spawn(listen(listener, target, impairment, state));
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

    /// Refuses new connections and leaves the others alone, as a firewall that rejects does.
    pub async fn refuse(&self) -> Result<()> {
        self.link.send_replace(Link::Refusing);
        eventually("the proxy's port to close", async || {
            ensure!(TcpStream::connect(self.addr.to_string()).await.is_err(), "it is open");
            Ok(())
        })
        .await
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

async fn listen(
    mut listener: TcpListener,
    target: Addr,
    impairment: Impairment,
    mut link: watch::Receiver<Link>,
) -> Result<()> {
    let (addr, for_connections, mut connections) = (listener.local_addr()?, link.clone(), JoinSet::new());
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => Some(accepted?.0),
            _ = link.wait_for(|link| *link == Link::Refusing) => None,
        };
        if let Some(client) = accepted {
            connections.spawn(forward(client, target.clone(), impairment, for_connections.clone()));
            while connections.try_join_next().is_some() {}
        } else {
            drop(listener);
            link.wait_for(|link| *link != Link::Refusing).await?;
            listener = TcpListener::bind(addr).await?;
        }
    }
}

async fn forward(
    mut client: TcpStream,
    target: Addr,
    impairment: Impairment,
    mut link: watch::Receiver<Link>,
) -> Result<()> {
    let mut copy = std::pin::pin!(async {
        let mut server = TcpStream::connect(target.to_string()).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        if let Impairment {
            delay: Duration::ZERO,
            bytes_per_second: None,
            breaks_after: None,
            answer: None,
            holds: None,
        } = impairment
        {
            tokio::io::copy_bidirectional(&mut client, &mut server).await?;
        } else {
            let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
            let down = copy_late(from_server, to_client, Impairment { answer: None, holds: None, ..impairment });
            if let Err(error) = tokio::try_join!(copy_late(from_client, to_server, impairment), down) {
                client.write_all(error.downcast::<Answered>()?.0.as_bytes()).await?;
            }
        }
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
            result = &mut copy, if state != Link::Frozen => return result,
        }
    }
}

/// The proxy answers for the server.
#[derive(Debug)]
struct Answered(&'static str);

impl std::fmt::Display for Answered {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.0)
    }
}

/// Reads on while earlier bytes wait, so that the delay does not limit the throughput.
async fn copy_late(mut from: ReadHalf<'_>, mut to: WriteHalf<'_>, impairment: Impairment) -> Result<()> {
    let (sender, mut in_flight) = mpsc::channel(1_024);
    let read = async move {
        let (mut buffer, mut carried) = (vec![0; 64 * 1_024], 0);
        while let length @ 1.. = from.read(&mut buffer).await? {
            carried += length;
            ensure!(impairment.breaks_after.is_none_or(|most| carried <= most), "the connection is broken on purpose");
            if let Some(answer) =
                impairment.answer.and_then(|answer| answer(&String::from_utf8_lossy(&buffer[..length])))
            {
                anyhow::bail!(Answered(answer));
            }
            while impairment.holds.is_some_and(|holds| holds(&String::from_utf8_lossy(&buffer[..length.min(256)]))) {
                sleep(Duration::from_millis(20)).await;
            }
            sender.send((Instant::now() + impairment.delay, buffer[..length].to_vec())).await?;
            if let Some(rate) = impairment.bytes_per_second {
                sleep(Duration::from_secs(length as u64) / rate).await;
            }
        }
        anyhow::Ok(())
    };
    let write = async {
        while let Some((due, bytes)) = in_flight.recv().await {
            sleep_until(due).await;
            to.write_all(&bytes).await?;
        }
        Ok(to.shutdown().await?)
    };
    tokio::try_join!(read, write).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_delayed_exchange_arrives_whole_and_late_in_both_directions() -> Result<()> {
        let (server, delay) = (TcpListener::bind("127.0.0.1:0").await?, Duration::from_millis(30));
        let proxy = Proxy::delaying(Addr::loopback(server.local_addr()?.port()), delay).await?;
        let (start, mut client) = (Instant::now(), TcpStream::connect(proxy.addr().to_string()).await?);
        client.write_all(b"hello").await?;
        client.shutdown().await?;
        let (mut accepted, _) = server.accept().await?;
        let (mut heard, mut said) = accepted.split();
        tokio::io::copy(&mut heard, &mut said).await?;
        said.shutdown().await?;

        let mut echo = String::new();
        client.read_to_string(&mut echo).await?;
        assert_eq!(echo, "hello");
        assert!(start.elapsed() >= 2 * delay);
        Ok(())
    }
}
