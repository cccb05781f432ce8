//! Reads `CLUSTER NODES`. It shares no code with attache's parser, so that one cannot hide the other's mistakes.

use std::ops::RangeInclusive;
use std::str::FromStr;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail};

use crate::addr::Addr;

/// How many hash slots a cluster has.
pub const SLOTS: usize = 16_384;

/// The slot of a key, with regard for its hash tag.
pub fn slot_of(key: &[u8]) -> u16 {
    let tag = key.iter().position(|&byte| byte == b'{').and_then(|open| {
        let rest = &key[open + 1..];
        rest.iter().position(|&byte| byte == b'}').filter(|&length| length > 0).map(|length| &rest[..length])
    });
    crc16::State::<crc16::XMODEM>::calculate(tag.unwrap_or(key)) % SLOTS as u16
}

/// A hash tag, with its braces, for keys in `slot`.
pub fn tag_of(slot: u16) -> String {
    /// The lowest number that hashes to each slot.
    static NUMBERS: LazyLock<Vec<u32>> = LazyLock::new(|| {
        let mut numbers = vec![0; SLOTS];
        (0..110_000)
            .rev()
            .for_each(|number: u32| numbers[usize::from(slot_of(number.to_string().as_bytes()))] = number);
        numbers
    });
    format!("{{{}}}", NUMBERS[usize::from(slot) % SLOTS])
}

/// What one server believes about all nodes.
#[derive(Clone, Debug)]
pub struct View {
    /// The server's own row comes first.
    pub rows: Vec<Row>,
}

/// What it believes about one.
#[derive(Clone, Debug)]
pub struct Row {
    pub id: String,
    pub addr: Addr,
    pub flags: Vec<String>,
    /// The ID of the node that this one replicates.
    pub primary: Option<String>,
    pub epoch: u64,
    pub slots: Vec<RangeInclusive<u16>>,
    /// Markers of slots that are migrating or importing, as Redis writes them.
    pub open_slots: Vec<String>,
}

impl View {
    /// How many nodes it lists. Meeting a node that it knows already adds a row for a moment, which does not count.
    pub fn known(&self) -> usize {
        self.rows.iter().filter(|row| !row.is("handshake")).count()
    }

    /// The server's own row.
    pub fn myself(&self) -> &Row {
        &self.rows[0]
    }

    /// The row of a node, if the server knows it.
    pub fn row(&self, id: &str) -> Option<&Row> {
        self.rows.iter().find(|row| row.id == id)
    }
}

impl Row {
    /// Whether the row carries a flag, such as `master` or `fail`.
    pub fn is(&self, flag: &str) -> bool {
        self.flags.iter().any(|own| own == flag)
    }

    /// How many slots the node owns.
    pub fn slot_count(&self) -> usize {
        self.slots.iter().map(ExactSizeIterator::len).sum()
    }
}

impl FromStr for View {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut rows = text.lines().map(str::parse).collect::<Result<Vec<Row>>>()?;
        let myself = rows.iter().position(|row| row.is("myself")).context("CLUSTER NODES has no row for myself")?;
        rows.swap(0, myself);
        Ok(Self { rows })
    }
}

impl FromStr for Row {
    type Err = anyhow::Error;

    fn from_str(line: &str) -> Result<Self> {
        let words: Vec<_> = line.split_whitespace().collect();
        let [id, addr, flags, primary, _, _, epoch, _, rest @ ..] = words.as_slice() else {
            bail!("CLUSTER NODES has a short line: {line}");
        };
        let (open, owned): (Vec<&str>, Vec<&str>) = rest.iter().partition(|word| word.starts_with('['));
        let range = |word: &str| {
            let (first, last) = word.split_once('-').unwrap_or((word, word));
            Ok(first.parse()?..=last.parse()?)
        };
        Ok(Self {
            id: id.to_string(),
            addr: addr.split_once('@').map_or(*addr, |(client, _)| client).parse()?,
            flags: flags.split(',').map(Into::into).collect(),
            primary: (*primary != "-").then(|| primary.to_string()),
            epoch: epoch.parse()?,
            slots: owned.into_iter().map(range).collect::<Result<_>>()?,
            open_slots: open.into_iter().map(Into::into).collect(),
        })
    }
}
