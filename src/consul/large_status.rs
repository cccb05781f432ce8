//! The status of a large cluster, whose rows are too many for one value in Consul as they are.

use std::io::Read;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};

use crate::model::{NodeStatus, Status};

/// A transaction carries its value as base64, within Consul's limit of 512 KiB.
const MOST_BYTES: usize = 370 * 1024;
/// The release before reads just these, and says how many it lacks.
const PLAIN_ROWS: usize = 100;
const MOST_UNPACKED_BYTES: u64 = 16 << 20;

#[derive(Serialize)]
pub struct StoredStatus {
    #[serde(flatten)]
    status: Status,
    /// Rows that count as omitted, as JSON under zstd and base64.
    #[serde(skip_serializing_if = "Option::is_none")]
    packed_nodes: Option<String>,
}

impl From<&Status> for StoredStatus {
    /// Rows that do not fit even so, as with names of hundreds of letters, are left out.
    fn from(status: &Status) -> Self {
        let (mut stored, mut rows) = (Self { status: status.clone(), packed_nodes: None }, status.nodes.len());
        while rows > PLAIN_ROWS && serde_json::to_vec(&stored).is_ok_and(|bytes| bytes.len() > MOST_BYTES) {
            rows -= if stored.packed_nodes.is_some() { (rows - PLAIN_ROWS).min(50) } else { 0 };
            stored.status.nodes.truncate(PLAIN_ROWS);
            stored.status.nodes_omitted = status.nodes.len() - PLAIN_ROWS;
            stored.packed_nodes = Some(pack(&status.nodes[PLAIN_ROWS..rows]).unwrap_or_default());
        }
        stored
    }
}

/// The status with its packed rows.
pub(super) fn unpacked(mut status: Status, stored: &[u8]) -> Status {
    #[derive(Deserialize)]
    struct Rest {
        packed_nodes: String,
    }
    if status.nodes_omitted > 0
        && let Some(rows) = serde_json::from_slice(stored).ok().and_then(|rest: Rest| unpack(&rest.packed_nodes))
    {
        status.nodes_omitted = status.nodes_omitted.saturating_sub(rows.len());
        status.nodes.extend(rows);
    }
    status
}

fn pack(rows: &[NodeStatus]) -> Option<String> {
    Some(BASE64_STANDARD.encode(zstd::encode_all(serde_json::to_vec(rows).ok()?.as_slice(), 1).ok()?))
}

fn unpack(text: &str) -> Option<Vec<NodeStatus>> {
    let (packed, mut json) = (BASE64_STANDARD.decode(text).ok()?, Vec::new());
    zstd::Decoder::new(packed.as_slice()).ok()?.take(MOST_UNPACKED_BYTES).read_to_end(&mut json).ok()?;
    serde_json::from_slice(&json).ok()
}
