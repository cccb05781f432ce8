use super::*;
use crate::testing::read_doc;

fn read(text: &str) -> Result<Vec<String>, String> {
    let settings = RedisSettings::parse(text.as_bytes()).map_err(|error| error.to_string())?;
    assert_eq!(RedisSettings::parse(settings.document().unwrap().as_bytes()).as_ref(), Ok(&settings));
    Ok(settings.0.iter().map(|(name, value)| format!("{name}={value}")).collect())
}

#[test]
fn a_document_is_read_as_people_type_it() {
    for (text, expected) in [
        ("MaxMemory: 1GB", "maxmemory=1gb"),
        ("maxmemory: 1 gb", "maxmemory=1gb"),
        ("maxmemory: 1073741824", "maxmemory=1073741824"),
        ("maxmemory: 1.5gb", "maxmemory=1610612736"),
        ("maxmemory: 2MiB", "maxmemory=2097152"),
        ("maxmemory-clients: 5%", "maxmemory-clients=5%"),
        ("\u{feff}# ours\r\nmaxmemory_policy: AllKeys-LRU\r\n", "maxmemory-policy=allkeys-lru"),
        ("activedefrag: yes", "activedefrag=yes"),
        ("activedefrag: true", "activedefrag=yes"),
        ("activedefrag: OFF", "activedefrag=no"),
        ("appendfsync: false", "appendfsync=no"),
        (r#"{"slowlog-log-slower-than": -1}"#, "slowlog-log-slower-than=-1"),
        ("timeout: '300'", "timeout=300"),
        ("notify-keyspace-events: KEg$", "notify-keyspace-events=KEg$"),
        ("save: ''", "save="),
        (r#"save: '""'"#, "save="),
        ("save: [900 1, 300  10]", "save=900 1 300 10"),
        ("client-output-buffer-limit: Replica 1GB 256mb 60", "client-output-buffer-limit=replica 1gb 256mb 60"),
    ] {
        assert_eq!(read(text), Ok(vec![expected.to_owned()]), "{text}");
    }
    assert_eq!([read(""), read("{}"), read("# nothing yet")], [const { Ok(Vec::new()) }; 3]);
}

#[test]
fn a_mistake_is_named_and_a_secret_is_not_repeated() {
    for (text, cause) in [
        ("RequirePass: hunter2", "requirepass is a secret"),
        ("tls-key-file-pass: hunter2", "is a secret"),
        ("dir: /hunter2", "names a path"),
        ("dbfilename: hunter2", "names a path"),
        ("tls-cert-file: hunter2", "names a path"),
        ("appendonly: no", "is the job's to set"),
        ("replicaof: hunter2 6379", "is the job's to set"),
        ("databases: 4", "only with a restart"),
        ("maxmemory-polcy: hunter2", "the nearest is maxmemory-policy"),
        ("oom-score-adj: yes", "not a setting that attache changes"),
        ("maxmemory: lots", "a size such as"),
        ("maxmemory: -1", "a size such as"),
        ("maxmemory: 99999999999999999999", "out of range"),
        ("maxmemory: {a: 1}", "a size such as"),
        ("maxmemory:", "has no value"),
        ("activedefrag: 2", "yes or no"),
        ("maxclients: 4", "at least 100"),
        ("maxmemory-policy: \"a\\nb\"", "one word"),
        ("save: 60 1 dir /tmp", "as in redis.conf"),
        ("hz: 1\nHZ: 2", "hz is given twice"),
        ("lua-time-limit: 1\nbusy-reply-threshold: 2", "is given twice"),
        ("requirepass hunter2", "\"name: value\" lines"),
        (&"#".repeat(65_537), "over the limit of 64 KiB"),
        (&format!("save: {}", "[".repeat(40)), "nested over 32 deep"),
    ] {
        let said = read(text).unwrap_err();
        assert!(said.contains(cause) && !said.contains("hunter2"), "{text:.40}: {said}");
    }
}

#[test]
fn a_change_mends_a_wrong_line_and_keeps_the_others() {
    let words = |text: &str| text.split(' ').map(str::to_owned).collect::<Vec<_>>();
    let mut changes = RedisSettings::changes_in(&words("save 60 1 300 10 Busy-Reply-Threshold 9 hz 20")).unwrap();
    changes.push(("dir".to_owned(), None));
    let edited = RedisSettings::edited(b"DIR: /tmp\nhz: lots\nlua-time-limit: 1\ntimeout: 5", &changes).unwrap();
    assert_eq!(
        read(&edited.document().unwrap()).unwrap(),
        ["busy-reply-threshold=9", "hz=20", "save=60 1 300 10", "timeout=5"]
    );
    let refused = |text| RedisSettings::changes_in(&words(text)).unwrap_err().to_string();
    assert!(refused("save 60 1 requirepass hunter2").starts_with("requirepass is a secret"));
    assert!(refused("hz 10 timeout").starts_with("timeout has no value"));
}

#[test]
fn the_manual_lists_every_setting_that_may_be_changed() {
    let manual = read_doc("docs/settings.md");
    let patterns: Vec<_> = manual.split('`').skip(1).step_by(2).map(wildmatch::WildMatch::new).collect();
    let is_listed = |tunable: &Tunable| tunable.names().any(|name| patterns.iter().any(|one| one.matches(name)));
    assert_eq!(Tunable::all().filter(|one| !is_listed(one)).map(|one| one.name).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn settings_that_did_not_come_by_a_document_are_held_to_the_same_rules() {
    let good =
        RedisSettings::parse(b"maxmemory: 1.5GB\nsave: ''\nappendfsync: no\nnotify-keyspace-events: KEA").unwrap();
    assert_eq!(good.allowed(), good);
    let bad = [("maxmemory", "1\0"), ("maxclients", "1"), ("dir", "/etc")];
    assert!(RedisSettings(bad.map(|(name, value)| (name.into(), value.into())).into()).allowed().is_empty());
    assert_eq!(memory_in_bytes("1\0"), None);
}
