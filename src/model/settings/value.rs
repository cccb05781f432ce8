//! A setting's value as people write it, and as Redis takes it.

use bytesize::ByteSize;
use serde_json::Value;

use super::catalog::{Kind, Tunable};
use super::error::SettingsError;

const LONGEST: usize = 200;
const CLASSES: [&str; 4] = ["normal", "replica", "slave", "pubsub"];

pub fn read(tunable: Tunable, value: &Value) -> Result<String, SettingsError> {
    let scalar = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let written = match value {
        Value::Null => return Err(SettingsError::NoValue(tunable.name)),
        Value::Array(items) if tunable.has_several_words() => items.iter().map(scalar).collect::<Vec<_>>().join(" "),
        other => scalar(other),
    };
    // As in redis.conf, an empty value may be a pair of quotes.
    let words: Vec<_> = written.trim().trim_matches(['"', '\'']).split_whitespace().collect();
    let text = words.join(" ").to_lowercase();
    let flag = match text.as_str() {
        "yes" | "true" | "on" => Some("yes".to_owned()),
        "no" | "false" | "off" => Some("no".to_owned()),
        _ => None,
    };
    let number = |least: i64| Some(text.parse::<i64>().ok().filter(|number| *number >= least)?.to_string());
    let is_word = |word: &str| word.chars().all(|letter| letter.is_ascii_alphanumeric() || "-$".contains(letter));
    let (read, expected) = match tunable.kind {
        Kind::Flag => (flag, "yes or no".to_owned()),
        Kind::Number => (number(i64::MIN), "a whole number".to_owned()),
        Kind::AtLeast(least) => (number(least), format!("a whole number of at least {least}")),
        Kind::Size => (size(&text.replace(' ', "")), "a number of bytes, or a size such as 512mb or 1gb".to_owned()),
        Kind::Word => (flag.or(Some(text).filter(|text| !text.is_empty() && is_word(text))), "one word".to_owned()),
        Kind::Letters => (Some(words.join(" ")).filter(|text| is_word(text)), "letters such as KEA".to_owned()),
        Kind::List | Kind::Limits => (
            Some(text).filter(|_| words.iter().all(|word| is_part_of_a_list(word))),
            "words and numbers as in redis.conf".to_owned(),
        ),
    };
    let value = || written.chars().take(40).collect();
    read.filter(|read| read.len() <= LONGEST).ok_or_else(|| SettingsError::BadValue {
        setting: tunable.name,
        value: value(),
        expected,
    })
}

pub fn is_part_of_a_list(word: &str) -> bool {
    memory_in_bytes(word).is_some() || CLASSES.iter().any(|class| class.eq_ignore_ascii_case(word))
}

/// A size that Redis reads stays as it is. Any other, such as `1.5gb` or `2GiB`, is given in bytes.
fn size(text: &str) -> Option<String> {
    let unit = text.trim_start_matches(|letter: char| letter.is_ascii_digit());
    let is_redis_own = ["", "b", "k", "kb", "m", "mb", "g", "gb"].contains(&unit);
    match memory_in_bytes(text) {
        Some(bytes) => Some(if is_redis_own { text.to_owned() } else { bytes.to_string() }),
        None => (unit == "%" && text != unit).then(|| text.to_owned()),
    }
}

/// To Redis a gb has 2^30 bytes, and a g has 10^9.
pub fn memory_in_bytes(text: &str) -> Option<u64> {
    let binary = |text: String, unit: &&str| text.replace(unit, &unit.replace('b', "ib"));
    let text = ["kb", "mb", "gb", "tb"].iter().fold(text.to_lowercase(), binary);
    let size = text.parse::<ByteSize>().ok().filter(|_| text.starts_with(|first: char| first.is_ascii_digit()))?;
    Some(size.0).filter(|bytes| i64::try_from(*bytes).is_ok())
}
