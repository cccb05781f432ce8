//! A TCP proxy that waits for one request and springs a trap on it, to hit an instant that no polling could.

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, JoinSet};

use crate::addr::Addr;
use crate::ports;
use crate::wait::PATIENCE;

/// What happens to the request.
#[derive(Debug)]
pub enum Trap {
    /// The process with this ID is frozen, and the request then goes on.
    FreezeBefore(u32),
    /// The process with this ID is frozen in the instant in which the reply reaches the client.
    FreezeAtReply(u32),
    /// It goes on with one text in place of another.
    Replace(String, String),
}

type Armed = Arc<Mutex<Option<(&'static str, Trap, oneshot::Sender<()>)>>>;

/// A running tap. Dropping it closes its port and all its connections.
#[derive(Debug)]
pub struct Tap {
    addr: Addr,
    armed: Armed,
    task: JoinHandle<()>,
}

impl Tap {
    /// Listens on a port of its own, and forwards to `target`.
    pub async fn start(target: Addr) -> Result<Self> {
        let (addr, armed) = (Addr::loopback(ports::one()?), Armed::default());
        let (listener, shared) = (TcpListener::bind(addr.to_string()).await?, armed.clone());
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(forward(client, target.clone(), shared.clone()));
                while connections.try_join_next().is_some() {}
            }
        });
        Ok(Self { addr, armed, task })
    }

    /// Where the tap listens.
    pub fn addr(&self) -> &Addr {
        &self.addr
    }

    /// Sets the trap at once, for the next request that contains `word`. The future waits until it has sprung.
    pub fn set(&self, word: &'static str, trap: Trap) -> impl Future<Output = Result<()>> + use<> {
        let (sender, sprung) = oneshot::channel();
        *self.armed.lock().unwrap() = Some((word, trap, sender));
        async move { Ok(tokio::time::timeout(PATIENCE, sprung).await.with_context(|| format!("waiting for {word}"))??) }
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn forward(mut client: TcpStream, target: Addr, armed: Armed) -> Result<()> {
    let mut server = TcpStream::connect(target.to_string()).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let freeze = |pid: u32| kill(Pid::from_raw(pid.cast_signed()), Signal::SIGSTOP);
    let (mut request, mut reply, mut at_reply) = (vec![0; 64 * 1_024], vec![0; 64 * 1_024], None);
    loop {
        tokio::select! {
            length = client.read(&mut request) => {
                let length @ 1.. = length? else { return Ok(()) };
                let mut bytes = request[..length].to_vec();
                let text = String::from_utf8_lossy(&request[..length]);
                let due = armed.lock().unwrap().take_if(|(word, ..)| text.contains(*word));
                match due {
                    Some((_, Trap::FreezeAtReply(pid), sprung)) => at_reply = Some((pid, sprung)),
                    Some((_, Trap::FreezeBefore(pid), sprung)) => {
                        freeze(pid)?;
                        let _ = sprung.send(());
                    }
                    Some((_, Trap::Replace(old, new), sprung)) => {
                        bytes = text.replace(&old, &new).into_bytes();
                        let _ = sprung.send(());
                    }
                    None => {}
                }
                server.write_all(&bytes).await?;
            }
            length = server.read(&mut reply) => {
                let length @ 1.. = length? else { return Ok(()) };
                let sprung = at_reply.take().map(|(pid, sprung)| freeze(pid).map(|()| sprung)).transpose()?;
                client.write_all(&reply[..length]).await?;
                let _ = sprung.map(|sprung| sprung.send(()));
            }
        }
    }
}
