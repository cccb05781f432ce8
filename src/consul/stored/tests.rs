use std::path::Path;

use proptest::prelude::*;
use serde_json::Value;

use super::*;
use crate::model::{History, Leader, Member, Pause, Record, Request, Status};

/// Every sample of every format version, by the name of its file.
fn samples() -> Vec<(String, Vec<u8>)> {
    let versions = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/stored").read_dir().unwrap();
    let files = versions.flat_map(|version| version.unwrap().path().read_dir().unwrap());
    let sample = |path: &Path| (path.file_stem().unwrap().to_str().unwrap().to_owned(), std::fs::read(path).unwrap());
    let mut samples: Vec<_> = files.map(|file| sample(&file.unwrap().path())).collect();
    samples.sort();
    samples
}

/// Reads a value as the type that its name starts with, and gives it as this release would store it.
fn reopen(name: &str, bytes: &[u8]) -> Result<Value, String> {
    fn through<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> Result<Value, String> {
        Ok(serde_json::from_slice(&encode(&decode::<T>(bytes)?)).unwrap())
    }
    match name.split('-').next().unwrap() {
        "history" => through::<History>(bytes),
        "leader" => through::<Leader>(bytes),
        "member" => through::<Member>(bytes),
        "paused" => through::<Pause>(bytes),
        "record" => through::<Record>(bytes),
        "request" => through::<Request>(bytes),
        "status" => through::<Status>(bytes),
        other => panic!("{other} is not a key"),
    }
}

/// `new` has all of `old`, and perhaps fields that were added since.
fn keeps(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => {
            old.iter().all(|(name, old)| new.get(name).is_some_and(|new| keeps(new, old)))
        }
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && std::iter::zip(new, old).all(|(new, old)| keeps(new, old))
        }
        _ => new == old,
    }
}

#[test]
fn what_any_release_stored_opens_whole() {
    assert!(samples().len() >= 9);
    for (name, bytes) in samples() {
        let reopened = reopen(&name, &bytes).unwrap_or_else(|error| panic!("{name}: {error}"));
        assert!(keeps(&reopened, &serde_json::from_slice(&bytes).unwrap()), "{name} became {reopened:#}");
    }
}

#[test]
fn a_record_of_the_first_release_gets_a_shard_for_each_primary() {
    let records = samples().into_iter().filter(|(name, _)| name.starts_with("record"));
    let records = records.map(|(_, bytes)| decode::<Record>(&bytes).unwrap());
    let old: Vec<_> = records.filter(|record| record.generation == 0 && record.phase == Phase::Formed).collect();
    assert!(!old.is_empty());
    for record in old {
        assert!(record.nodes.iter().all(|(id, node)| record.primary_of(*id) == Some(node.shard)), "{record:?}");
    }
}

#[test]
fn unknown_fields_are_passed_over_and_an_unknown_version_is_refused() {
    for (name, bytes) in samples() {
        let mut value: Value = serde_json::from_slice(&bytes).unwrap();
        value["added_later"] = "anything".into();
        assert_eq!(reopen(&name, value.to_string().as_bytes()), reopen(&name, &bytes));
        value["version"] = (VERSION + 1).into();
        assert!(reopen(&name, value.to_string().as_bytes()).unwrap_err().contains("format version"), "{name}");
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn a_damaged_value_is_refused_or_reads_the_same_when_stored_again(
        (name, mut bytes) in prop::sample::select(samples()),
        at: prop::sample::Index,
        byte in prop::sample::select(b"0129-.,:\"{}[] az\xff".to_vec()),
    ) {
        let at = at.index(bytes.len());
        prop_assert!(reopen(&name, &bytes[..at.min(bytes.len() - 2)]).is_err());
        bytes[at] = byte;
        if let Ok(value) = reopen(&name, &bytes) {
            prop_assert_eq!(reopen(&name, value.to_string().as_bytes()), Ok(value));
        }
    }
}
