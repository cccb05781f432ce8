//! Hands out loopback ports that no other test, in this process or another, will be given.
//!
//! A process claims a block of ports by listening on its first one until it exits. No port is handed out twice, so the
//! address of a dead node stays dead, and all lie below the range from which the kernel picks for outgoing connections.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::ops::Range;
use std::sync::Mutex;

use anyhow::{Context, Result};

const FIRST: u16 = 10_000;
const END: u16 = 32_700;
const BLOCK: u16 = 100;

/// How far above its client port Redis 6.2 puts the cluster bus.
pub const BUS_OFFSET: u16 = 10_000;

/// One free port.
pub fn one() -> Result<u16> {
    static POOL: Mutex<Range<u16>> = Mutex::new(0..0);
    take(&POOL, &[0])
}

/// A free port, such that the port [`BUS_OFFSET`] above it is reserved as well.
pub fn with_bus() -> Result<u16> {
    static POOL: Mutex<Range<u16>> = Mutex::new(0..0);
    take(&POOL, &[0, BUS_OFFSET])
}

/// A run of 99 ports, for a program that hands out ports of its own.
pub fn block() -> Result<Range<u16>> {
    claim(&[0])
}

fn take(pool: &Mutex<Range<u16>>, offsets: &[u16]) -> Result<u16> {
    let mut pool = pool.lock().unwrap();
    loop {
        match pool.next() {
            Some(port) if offsets.iter().all(|offset| is_free(port + offset)) => return Ok(port),
            Some(_) => {}
            None => *pool = claim(offsets)?,
        }
    }
}

fn claim(offsets: &[u16]) -> Result<Range<u16>> {
    static CLAIMS: Mutex<Vec<TcpListener>> = Mutex::new(Vec::new());
    let end = END - offsets.iter().max().unwrap_or(&0);
    let mut starts: Vec<u16> = (FIRST..end).step_by(BLOCK.into()).collect();
    fastrand::shuffle(&mut starts);
    let (start, listeners) = starts
        .into_iter()
        .find_map(|start| Some((start, listen(start, offsets)?)))
        .with_context(|| format!("every block of ports from {FIRST} to {END} is taken; run fewer tests at once"))?;
    CLAIMS.lock().unwrap().extend(listeners);
    Ok(start + 1..start + BLOCK)
}

fn listen(port: u16, offsets: &[u16]) -> Option<Vec<TcpListener>> {
    offsets.iter().map(|offset| TcpListener::bind((Ipv4Addr::LOCALHOST, port + offset)).ok()).collect()
}

/// Probes by connecting: a listener, however brief, could live on in a child that another thread is just starting.
fn is_free(port: u16) -> bool {
    TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_err()
}
