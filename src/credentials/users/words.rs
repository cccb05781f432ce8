//! The words of a line of redis.conf. A shell's rules differ: to Redis a `#` inside a line begins a password's hash, and
//! a backslash outside quotes is itself.

/// `None` if a quote is not closed, or is followed by more of the word.
pub fn split(line: &str) -> Option<Vec<String>> {
    let (mut words, mut rest) = (Vec::new(), line.trim_ascii_start());
    while !rest.is_empty() {
        let end = rest.find(|letter: char| letter.is_ascii_whitespace() || "\"'".contains(letter));
        let (plain, more) = rest.split_at(end.unwrap_or(rest.len()));
        let (quoted, more) = if more.starts_with(['"', '\'']) { unquote(more)? } else { (String::new(), more) };
        more.chars().next().is_none_or(|next| next.is_ascii_whitespace()).then_some(())?;
        words.push(plain.to_owned() + &quoted);
        rest = more.trim_ascii_start();
    }
    Some(words)
}

/// What stands between the quote that `text` begins with and its match, and what follows that.
fn unquote(text: &str) -> Option<(String, &str)> {
    let (quote, mut rest) = text.as_bytes().split_first()?;
    let mut bytes = Vec::new();
    loop {
        let (byte, more) = match (quote, rest) {
            (b'"', [b'\\', b'x', high, low, more @ ..]) if let Ok(byte) = hex::decode([*high, *low]) => {
                (*byte.first()?, more)
            }
            (b'"', [b'\\', letter, more @ ..]) => {
                let escapes = [(b'n', b'\n'), (b'r', b'\r'), (b't', b'\t'), (b'b', 8), (b'a', 7)];
                (escapes.iter().find(|(name, _)| name == letter).map_or(*letter, |(_, byte)| *byte), more)
            }
            (b'\'', [b'\\', b'\'', more @ ..]) => (b'\'', more),
            (_, [last, more @ ..]) if last == quote => {
                return Some((String::from_utf8(bytes).ok()?, str::from_utf8(more).ok()?));
            }
            (_, [byte, more @ ..]) => (*byte, more),
            (_, []) => return None,
        };
        bytes.push(byte);
        rest = more;
    }
}

/// The line that Redis splits into just these words.
pub fn join(words: &[String]) -> String {
    let is_special = |letter: char| letter.is_ascii_control() || " \"'".contains(letter);
    let escape = |letter: char| match is_special(letter) || letter == '\\' {
        true => format!("\\x{:02x}", u32::from(letter)),
        false => letter.to_string(),
    };
    let word = |word: &String| match word.is_empty() || word.contains(is_special) {
        true => format!("\"{}\"", word.chars().map(escape).collect::<String>()),
        false => word.clone(),
    };
    words.iter().map(word).collect::<Vec<_>>().join(" ")
}
