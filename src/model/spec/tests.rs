use proptest::prelude::*;

use super::document::MAX_BYTES;
use super::*;
use crate::model::{Reason, RestoredSpec, SpecState};

fn spec(primaries: usize, replicas: usize) -> Spec {
    Spec::new(primaries, replicas).unwrap()
}

#[test]
fn the_spec_is_read_as_people_and_terraform_write_it() {
    for text in [
        "primary-count: 3\nreplica-count: 6",
        "\"primary-count\": 3\n\"replica-count\": 6\n",
        r#"{"primary-count":3,"replica-count":6}"#,
        "{\n\t\"primary-count\": \"3\",\n\t\"replica-count\": \"6\"\n}",
        "primary-count: '3'\nreplica-count: \" 6\"\n",
        "\u{feff}# sizes\r\nprimary-count: 3 # shards\r\nreplica-count: 6\r\n",
        "---\n  primary-count: 3.0\n  replica-count: 06\n...\n",
        "owner: storage\nprimary-count: 3\nreplica-count: 6\non-data-loss: null\nmax-keys-per-second: 0",
    ] {
        assert_eq!(Spec::parse(text.as_bytes()), Ok(spec(3, 6)), "{text}");
    }
}

#[test]
fn the_optional_settings_are_read() {
    let read = Spec::parse(b"{primary-count: 1, replica-count: 0, on-data-loss: recreate, max-keys-per-second: 50}");
    let expected = Spec { on_data_loss: OnDataLoss::Recreate, max_keys_per_second: NonZeroU32::new(50), ..spec(1, 0) };
    assert_eq!(read, Ok(expected));
}

#[test]
fn words_are_read_whatever_their_case_and_a_spec_can_be_written_out_again() {
    let text =
        "{primary-count: 1, replica-count: 0, on-data-loss: RECREATE, when-full: ' Evict', when-unlike: pRoceed}";
    let (on_data_loss, when_full, when_unlike) = (OnDataLoss::Recreate, WhenFull::Evict, WhenUnlike::Proceed);
    let expected = Spec { on_data_loss, when_full, when_unlike, ..spec(1, 0) };
    assert_eq!(Spec::parse(text.as_bytes()), Ok(expected));
    assert_eq!(Spec::parse(expected.document().unwrap().as_bytes()), Ok(expected));
    assert_eq!(spec(3, 0).document().unwrap(), "primary-count: 3\nreplica-count: 0\n");
}

#[test]
fn the_operators_own_keys_may_hold_any_yaml() {
    let nested = format!("deep: {}{}", "[".repeat(31), "]".repeat(31));
    for own in [
        "base: &base {team: storage, on: yes}\nother: {<<: *base, 7: .inf}",
        "when: later\nfull: no\n12: twelve\ntrue: ~",
        "note: |\n  two\n  lines\nkey: !!binary aGk=\nsince: 2026-01-02",
        "big: 12345678901234567890\ntagged: !Ref other",
        &nested,
    ] {
        let text = format!("{own}\nprimary-count: 3\nreplica-count: 6\n");
        assert_eq!(Spec::parse(text.as_bytes()), Ok(spec(3, 6)), "{own}");
        let rewritten = Spec::rewrite(text.as_bytes(), 4, 4).unwrap();
        let kept = |text: &str| document::read(text.as_bytes()).unwrap().into_iter().rev().skip(2).collect::<Vec<_>>();
        assert_eq!(kept(&rewritten), kept(&text));
    }
}

#[test]
fn a_document_past_the_limits_is_refused_for_that() {
    let doubling: String = (0..40).map(|n| format!("a{}: &a{} [*a{n}, *a{n}]\n", n + 1, n + 1)).collect();
    let merging: String = (0..40).map(|n| format!("a{}: &a{} {{<<: [*a{n}, *a{n}]}}\n", n + 1, n + 1)).collect();
    for text in [
        format!("a: &a [{}]\nb: [{}]", "1,".repeat(15_000), "*a,".repeat(10_000)),
        format!("a: &a [{}]\nb: [{}]", "1,".repeat(3_000), "*a,".repeat(5_000)),
        format!("a: &a {}\nb: [{}]", "x".repeat(30_000), "*a,".repeat(9_000)),
        format!("a0: &a0 x\n{doubling}"),
        format!("a0: &a0 {{x: 1}}\n{merging}"),
        format!("a: {}", "[".repeat(65_000)),
        "[".repeat(65_000),
        "{a: ".repeat(16_000),
        format!("a:\n  {}x", "- ".repeat(30_000)),
        format!("a:\n  {}x", "? ".repeat(30_000)),
        format!("a: {}{}", "[".repeat(32), "]".repeat(32)),
    ] {
        assert_eq!(Spec::parse(text.as_bytes()), Err(SpecError::TooComplex), "{text:.40}");
    }
}

#[test]
fn a_bad_spec_is_refused_with_its_cause() {
    for (text, cause) in [
        ("", "\"primary-count\" is missing"),
        ("primary-count: 3", "\"replica-count\" is missing"),
        ("primary-count: [3", "not YAML"),
        ("primary-count: 3\nprimary-count: 4\nreplica-count: 0", "duplicate"),
        ("primary-count:3", "\"name: value\""),
        ("primary-count: -3\nreplica-count: 0", "is -3, but must be a whole number"),
        ("primary-count: 3\nreplica-count: 1.5", "is 1.5, but must be a whole number"),
        ("primary-count: 3\nreplica-count:", "is empty"),
        ("primary-count: 0\nreplica-count: 3", "at least 1"),
        ("primary-count: 500\nreplica-count: 501", "1001 nodes"),
        ("primary_count: 3\nreplica-count: 3", "did you mean \"primary-count\"?"),
        ("primaryCount: 3\nreplica-count: 3", "did you mean \"primary-count\"?"),
        ("primary-count: 3\nreplicas: 3", "did you mean \"replica-count\"?"),
        ("primary-count: 3\nreplica-count: 3\non-data-los: wait", "did you mean \"on-data-loss\"?"),
        ("primary-count: 3\nreplica-count: 3\non-data-loss: yes", "\"wait\" or \"recreate\""),
        ("primary-count: 3\nreplica-count: 3\nwhen_full: evict", "did you mean \"when-full\"?"),
        ("primary-count: 3\nreplica-count: 3\nwhen-full: drop", "\"wait\" or \"evict\""),
    ] {
        let error = Spec::parse(text.as_bytes()).unwrap_err().to_string();
        assert!(error.contains(cause), "{text:?}: {error}");
    }
    assert_eq!(Spec::parse(b"\xff\xfep\0"), Err(SpecError::NotText));
    assert_eq!(Spec::parse(&[b'#'; MAX_BYTES + 1]), Err(SpecError::TooLarge(MAX_BYTES + 1)));
}

#[test]
fn rewriting_keeps_other_keys_and_mends_bad_counts() {
    let text = Spec::rewrite(b"owner: storage\nprimary-count: -1\n", 4, 4).unwrap();
    assert_eq!(text, "owner: storage\nprimary-count: 4\nreplica-count: 4\n");
    assert_eq!(Spec::rewrite(b"", 0, 1), Err(SpecError::NoPrimaries));
}

#[test]
fn the_last_good_spec_outlives_a_bad_a_missing_and_a_rewound_one() {
    let mut state = SpecState::default();
    let mut read = |entry: Option<(u64, &str)>| {
        state.read("key", entry.map(|(index, text)| (index, text.as_bytes())));
        (state.good, state.problem.as_ref().map(|problem| problem.reason))
    };
    let (small, large) = ("{primary-count: 3, replica-count: 3}", "{primary-count: 4, replica-count: 4}");
    assert_eq!(read(None), (None, Some(Reason::SpecMissing)));
    assert_eq!(read(Some((10, large))), (Some(spec(4, 4)), None));
    assert_eq!(read(Some((11, "oops"))), (Some(spec(4, 4)), Some(Reason::SpecInvalid)));
    assert_eq!(read(Some((5, small))), (Some(spec(4, 4)), Some(Reason::SpecRewound)));
    assert_eq!(read(Some((5, small))), (Some(spec(4, 4)), Some(Reason::SpecRewound)));
    assert_eq!(read(Some((6, small))), (Some(spec(3, 3)), None));
    assert_eq!(read(None), (Some(spec(3, 3)), Some(Reason::SpecMissing)));
    assert_eq!(read(Some((7, large))), (Some(spec(4, 4)), None));
    assert_eq!(read(None), (Some(spec(4, 4)), Some(Reason::SpecMissing)));
    assert_eq!(read(Some((6, small))), (Some(spec(4, 4)), Some(Reason::SpecRewound)));
}

#[test]
fn of_two_doubts_the_larger_counts_are_kept() {
    let mut state = SpecState::default();
    state.read("key", Some((5, b"{primary-count: 1, replica-count: 1}")));
    for keep in [spec(3, 3), spec(2, 2)] {
        state.share("key", RestoredSpec { index: 5, keep });
    }
    assert_eq!(state.good, Some(spec(3, 3)));
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn any_document_gives_a_spec_within_the_limits_or_an_error(
        text in r#"((primary-count|replica-count|[a-z_é-]{0,16}): ?[-0-9.e"'\[\]{}&*!~ ]{0,6}\r?\n){0,4}"#,
    ) {
        if let Ok(spec) = Spec::parse(text.as_bytes()) {
            prop_assert!(spec.primaries >= 1 && spec.total() <= MAX_NODES);
        }
    }

    #[test]
    fn counts_that_are_written_are_read_back(primaries in 1..500usize, replicas in 0..500usize) {
        let text = Spec::rewrite(b"note: kept", primaries, replicas).unwrap();
        prop_assert_eq!(Spec::parse(text.as_bytes()), Ok(spec(primaries, replicas)));
    }
}

#[test]
fn a_host_timeout_is_a_duration_with_its_unit_or_off() {
    let read =
        |value: &str| Spec::parse(format!("primary-count: 3\nreplica-count: 3\nhost-timeout: {value}").as_bytes());
    for (value, millis) in [("1s", 1_000), ("' 1 S '", 1_000), ("1.5s", 1_500), ("500ms", 500), ("1m", 60_000)] {
        let spec = read(value).unwrap();
        assert_eq!(spec.host_timeout.unwrap().whole().as_millis(), millis, "{value}");
        assert_eq!(Spec::parse(spec.document().unwrap().as_bytes()), Ok(spec));
        assert_eq!(serde_json::from_value::<Spec>(json!(spec)).unwrap(), spec);
    }
    for value in ["off", "'Off'", "false", "0", "0s", "", "''"] {
        assert_eq!(read(value), Ok(spec(3, 3)), "{value}");
    }
    for value in ["1", "1000", "499ms", "61s", "-1s", "on", "[1s]", "18446744073709551615s 1000ms"] {
        assert!(matches!(read(value), Err(SpecError::BadValue { setting: "host-timeout", .. })), "{value}");
    }
}
