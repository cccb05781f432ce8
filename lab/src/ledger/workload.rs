//! How the ledger's clients write.

use std::time::Duration;

/// How the clients write. Seven writes in ten make a key, two append to one, and one deletes one.
#[derive(Clone, Debug)]
pub struct Workload {
    /// How many clients write, each one command at a time and to keys of its own.
    pub writers: usize,
    /// How long a client rests between writes. `None` is flat out.
    pub pause: Option<Duration>,
    /// Follow each write with `WAIT` for this many replicas, so that [`Promise::Confirmed`] covers it.
    pub confirm: Option<usize>,
    /// How many keys a client makes before it only appends and deletes.
    pub keys_per_writer: usize,
    /// Without this, the deletes are appends too.
    pub deletes: bool,
    /// Keep all keys in this slot.
    pub slot: Option<u16>,
    /// How long one attempt may take before it is in doubt and made again.
    pub attempt_within: Duration,
}

impl Default for Workload {
    /// A light load, of about 100 writes a second.
    fn default() -> Self {
        Self {
            writers: 2,
            pause: Some(Duration::from_millis(20)),
            confirm: None,
            keys_per_writer: usize::MAX,
            deletes: true,
            slot: None,
            attempt_within: Duration::from_secs(2),
        }
    }
}

impl Workload {
    /// The light load for a test that allows no client error. It outwaits a busy machine, but not the ten seconds for
    /// which a lost election holds writes.
    pub fn patient() -> Self {
        Self { attempt_within: Duration::from_secs(8), ..Self::default() }
    }

    /// The light load, with each write confirmed by a replica: the one to use around crashes.
    pub fn confirmed() -> Self {
        Self { confirm: Some(1), ..Self::default() }
    }
}
