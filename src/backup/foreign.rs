//! Finds the data among files that attache did not write: a dump, an append-only file or folder, a node's data folder,
//! or what `redis-cli --cluster backup` leaves.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::archive::{Archive, File, Listing, within};
use super::manifest::{Manifest, ShardFile, shard_of};
use super::unpack::plain_name;
use crate::model::{SLOT_COUNT, SlotSet};

/// What `redis-cli --cluster backup` writes beside the primaries' files.
const NODES_FILE: &str = "nodes.json";
/// Copying a folder can put its files in any order. A dump that is newer by more than this has outlived the log.
const COPYING: Duration = Duration::from_secs(3_600);
const MOST_FOLDERS: usize = 20;

/// What one scratch server loads.
#[derive(Clone)]
pub struct Part {
    /// As messages and the record of a restore name it.
    pub name: String,
    /// The only file, or the manifest of an append-only folder.
    pub main: String,
    /// The other files of such a folder.
    pub beside: Option<Vec<String>>,
    /// Only the keys of these count.
    pub slots: SlotSet,
    pub recorded: Option<ShardFile>,
}

impl Part {
    /// One file, all of whose keys count.
    fn one(path: &str) -> Self {
        Self { name: path.to_owned(), main: path.to_owned(), beside: None, slots: SlotSet::all(), recorded: None }
    }
}

/// What is meant by one file of `archive`. One that belongs to an append-only folder stands for all of that.
pub async fn file(archive: &Archive, name: &str) -> Result<Part> {
    ensure!(name != Manifest::FILE && name != NODES_FILE, "{name} holds no keys; give its folder");
    let (stem, listing) = match (log_stem(name), archive.list("").await) {
        (Some(stem), listing) => (stem, listing?),
        // It may be a base from before Redis 7, which keeps its old name.
        (None, Ok(listing)) => (plain_name(name), listing),
        // A right to read one file need not come with one to list its folder.
        (None, Err(_)) => return Ok(Part::one(name)),
    };
    let is_its = |file: &&File| is_log_manifest(file) && log_stem(&file.name) == Some(stem);
    // Other programs write files with that ending too.
    let has_parts = listing.files.iter().any(|file| log_stem(&file.name) == Some(stem) && !is_log_manifest(file));
    let manifest = listing.files.iter().find(is_its).filter(|_| has_parts || log_stem(name).is_some());
    if let Some(manifest) = manifest {
        return Ok(log("", manifest, &listing).0);
    }
    let is_increment = |file: &File| log_stem(&file.name) == Some(stem) && plain(&file.name).ends_with(".incr.aof");
    ensure!(
        !listing.files.iter().any(is_increment),
        "{name} is only a part of an append-only folder, and {stem}.manifest is not beside it"
    );
    Ok(Part::one(name))
}

/// What is meant by a folder that holds no backup of attache's. Empty if it holds no data either. If it has both a dump
/// and a log, a sentence says which is passed over.
pub async fn folder(archive: &Archive, listing: &Listing) -> Result<(Vec<Part>, Option<String>)> {
    if let Some(nodes) = listing.files.iter().find(|file| plain(&file.name) == NODES_FILE)
        && listing.files.iter().any(|file| plain(&file.name).starts_with("redis-node-"))
    {
        return Ok((primaries(archive, &nodes.name, listing).await?, None));
    }
    let is_shard = |file: &File| shard_of(&file.name).is_some();
    ensure!(
        !listing.files.iter().any(is_shard),
        "it is a backup that was never finished: it has no {}",
        Manifest::FILE
    );
    let dump = only(listing, ".rdb", "dump.rdb");
    let log = match logs(archive, listing).await?.as_slice() {
        [] => only(listing, ".aof", "appendonly.aof")?.map(|file| (Part::one(&file.name), file.modified)),
        [log] => Some(log.clone()),
        [(one, _), (other, _), ..] => bail!("it has several append-only folders; give {} or {}", one.main, other.main),
    };
    let dump = if log.is_some() { dump.unwrap_or_default() } else { dump? };
    let (part, other) = match (dump, log) {
        (Some(dump), Some((log, at))) if dump.modified.duration_since(at).is_ok_and(|newer| newer > COPYING) => {
            (Part::one(&dump.name), Some(format!("{} is older than the dump", log.main)))
        }
        (dump, Some((log, _))) => (log, dump.map(|dump| format!("{} lacks any writes since it was saved", dump.name))),
        (Some(dump), None) => (Part::one(&dump.name), None),
        (None, None) => match listing.files.iter().find(|file| log_stem(&file.name).is_some()) {
            Some(part) => return Ok((vec![file(archive, &part.name).await?], None)),
            None => return Ok((Vec::new(), None)),
        },
    };
    Ok((vec![part], other.map(|why| format!("{why}, so it is passed over; --from can name it."))))
}

/// The one file with this ending, or of several the one with the name that a server gives it by default.
fn only<'a>(listing: &'a Listing, ending: &str, default: &str) -> Result<Option<&'a File>> {
    // A server writes to temp-… first, and macOS leaves a ._… beside each file that it copies.
    let is_data = |name: &str| name.ends_with(ending) && !name.starts_with("temp-") && !name.starts_with('.');
    let mut files: Vec<_> =
        listing.files.iter().filter(|file| is_data(&plain(&file.name)) && log_stem(&file.name).is_none()).collect();
    for is_meant in [&(|name: &str| plain(name) == default) as &dyn Fn(&str) -> bool, &|name| name == default] {
        if files.iter().any(|file| is_meant(&file.name)) {
            files.retain(|file| is_meant(&file.name));
        }
    }
    if let [one, other, ..] = files[..] {
        bail!(
            "it has {} such files as {} and {}. Give one of them; or, if each is a shard's, one after the other with --missing",
            files.len(),
            one.name,
            other.name
        );
    }
    Ok(files.pop())
}

/// The append-only folders that a folder is or has, each with the time of its last write.
async fn logs(archive: &Archive, listing: &Listing) -> Result<Vec<(Part, SystemTime)>> {
    let of = |folder: &str, listing: &Listing| {
        let manifests = listing.files.iter().filter(|file| is_log_manifest(file));
        // Other programs write files with this ending too.
        let has_parts = |(log, _): &(Part, _)| log.beside.as_ref().is_some_and(|parts| !parts.is_empty());
        manifests.map(|manifest| log(folder, manifest, listing)).filter(has_parts).collect::<Vec<_>>()
    };
    let mut logs = of("", listing);
    if let Some(usual) = listing.folders.iter().find(|name| name.eq_ignore_ascii_case("appendonlydir")) {
        logs.extend(of(usual, &archive.list(usual).await?));
    }
    if logs.is_empty() {
        for folder in listing.folders.iter().take(MOST_FOLDERS) {
            logs.extend(archive.list(folder).await.iter().flat_map(|listing| of(folder, listing)));
        }
    }
    Ok(logs)
}

fn log(folder: &str, manifest: &File, listing: &Listing) -> (Part, SystemTime) {
    // A file from before Redis 7 stays the base, under its old name, until the first rewrite.
    let stem = log_stem(&manifest.name);
    let belongs = |file: &&File| log_stem(&file.name) == stem || Some(plain_name(&file.name)) == stem;
    let parts = || listing.files.iter().filter(belongs).filter(|file| !is_log_manifest(file));
    let beside = Some(parts().map(|file| within(folder, &file.name)).collect());
    let modified = parts().map(|file| file.modified).max().unwrap_or(manifest.modified);
    (Part { beside, ..Part::one(&within(folder, &manifest.name)) }, modified)
}

fn is_log_manifest(file: &File) -> bool {
    let name = plain(&file.name);
    name.ends_with(".manifest") && !name.starts_with("temp-") && !name.starts_with('.')
}

/// `appendonly.aof`, of `appendonly.aof.manifest` and of names such as `appendonly.aof.1.base.rdb`.
fn log_stem(name: &str) -> Option<&str> {
    let (rest, ending) = plain_name(name).rsplit_once('.')?;
    if ending.eq_ignore_ascii_case("manifest") {
        return Some(rest);
    }
    let (rest, kind) = rest.rsplit_once('.')?;
    let (stem, number) = rest.rsplit_once('.')?;
    let is_part =
        ["base", "incr"].iter().any(|known| kind.eq_ignore_ascii_case(known)) && number.parse::<u64>().is_ok();
    is_part.then_some(stem)
}

fn plain(name: &str) -> String {
    plain_name(name).to_lowercase()
}

/// The file of each primary that the last run of `redis-cli --cluster backup` saw. Earlier runs may have left others.
async fn primaries(archive: &Archive, nodes: &str, listing: &Listing) -> Result<Vec<Part>> {
    #[derive(Deserialize)]
    struct Node {
        name: String,
        host: String,
        port: u16,
        slots: Vec<(u16, u16)>,
        #[serde(default)]
        importing: BTreeMap<u16, String>,
    }
    let bytes = archive.read(nodes, Manifest::MAX_BYTES).await?.unwrap_or_default();
    let nodes: Vec<Node> = serde_json::from_slice(&bytes).with_context(|| format!("its {nodes} is damaged"))?;
    let mut found = Vec::new();
    for Node { name, host, port, slots, importing } in nodes {
        let slots = slots.into_iter().flat_map(|(first, last)| first..=last).chain(importing.into_keys());
        let slots: SlotSet = slots.filter(|slot| usize::from(*slot) < SLOT_COUNT).collect();
        let wanted = format!("redis-node-{host}-{port}-{name}.rdb").to_lowercase();
        match listing.files.iter().find(|file| plain(&file.name) == wanted) {
            _ if slots.is_empty() => {}
            Some(file) => found.push(Part { slots, ..Part::one(&file.name) }),
            None => bail!("it lacks {wanted}, which has {}", slots.describe()),
        }
    }
    let lacking = SlotSet::all().minus(&found.iter().map(|part| &part.slots).collect());
    ensure!(
        lacking.is_empty(),
        "by its {NODES_FILE}, no file has {}. To do without them, give one file after the other with --missing",
        lacking.describe()
    );
    Ok(found)
}
