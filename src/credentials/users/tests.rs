use proptest::prelude::*;

use super::*;

fn parsed(text: &str) -> UsersFile {
    UsersFile::parse(text).unwrap_or_else(|error| panic!("{error}"))
}

#[test]
fn a_line_is_split_as_redis_splits_it() {
    for (line, words) in [
        ("  user a  on\t#ab12 >c\\d ", &["user", "a", "on", "#ab12", ">c\\d"][..]),
        (r#"">a b\x41\n\"" '>it\'s \n' >"x y""#, &[">a bA\n\"", ">it's \\n", ">x y"]),
        (r#""" "\xZZ" "é\xc3\xa9""#, &["", "xZZ", "éé"]),
    ] {
        assert_eq!(words::split(line).unwrap(), words);
    }
    assert_eq!([r#"a "b"#, "'a'b", r#""a\""#].map(words::split), [None, None, None]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_words_come_back_from_their_line(words in prop::collection::vec("[ -\"'\\\\ax#é\n\t]{0,6}", 0..5)) {
        prop_assert_eq!(words::split(&words::join(&words)), Some(words));
    }
}

#[test]
fn the_last_rule_decides_who_gets_in() {
    let secret = Secret::new("a");
    let hash = Password::Clear(secret.clone()).hash();
    for (rules, accepts, is_open) in [
        ("on >a".to_owned(), true, false),
        (format!("ON >b #{hash}"), true, false),
        (format!("on >a !{hash}"), false, false),
        ("on >a resetpass >b".to_owned(), false, false),
        (">a".to_owned(), false, false),
        ("on >a reset".to_owned(), false, false),
        ("on >b nopass".to_owned(), true, true),
        ("on nopass >b".to_owned(), false, false),
        ("off nopass".to_owned(), false, false),
    ] {
        let user = UserRules::of(&rules);
        assert_eq!((user.accepts(&secret), user.is_open()), (accepts, is_open), "{rules}");
    }
}

#[test]
fn a_broken_file_is_named_by_its_line_and_no_password_is_repeated() {
    for (text, cause) in [
        ("# ours\nuser app on \">hunter2\n", "line 2 has a quote"),
        ("user app on >hunter2\r\nUSER app off\r\n", "line 2 is the second for the user \"app\""),
        ("masterauth hunter2 hunter2\n", "line 1 has too few or too many"),
        ("user\n", "line 1 has too few"),
        ("\u{feff}user app on >hunter2\n", "byte-order mark"),
        (&"#".repeat(LARGEST + 1), "over 1048576 bytes"),
    ] {
        let said = UsersFile::parse(text).err().unwrap().to_string();
        assert!(said.contains(cause) && !said.contains("hunter2"), "{said}");
    }
}

#[test]
fn an_edit_changes_one_line_and_opening_can_be_undone() {
    let text = "# ours\nuser default off\nuser a on >1 ~*\nmasteruser a\nMasterAuth 1\nrename-command KEYS \"\"\n";
    let file = parsed(text);
    assert_eq!(file.other_lines, [(6, "rename-command".to_owned())]);
    assert_eq!(file.with_user("a", None), text.replace("user a on >1 ~*\n", ""));
    assert_eq!(file.with_user("b", Some(&UserRules::of("on >2"))), format!("{text}user b on >2\n"));

    let open = parsed(&file.opened());
    assert!(!file.is_open() && open.is_open() && open.awaits_closing() && open.replication.is_none());
    assert_eq!(open.closed(), text);
    let rotated = parsed(&open.with_replication_password(&Secret::new("x y")));
    assert_eq!(parsed(&rotated.closed()).replication.unwrap().password.expose(), "x y");
    assert!(!parsed("requirepass a").is_open() && parsed("requirepass \"\"").is_open());
    assert_eq!(UsersFile::revision_in("user a \"\n# revision 12\n"), Some(12));
}
