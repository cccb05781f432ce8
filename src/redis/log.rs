//! Finds in a server's output why it has ended.

/// No message repeats more of it.
const LONGEST: usize = 400;
/// The settings whose values are secret.
const SECRET: [&str; 6] =
    ["user", "requirepass", "masterauth", "primaryauth", "tls-key-file-pass", "tls-client-key-file-pass"];

/// What the server last said of a failure, given the ends of its two streams. It has no clock in it, and no password.
pub fn last_words(stdout: &str, stderr: &str) -> Option<String> {
    // A fault of the configuration comes before there is a log. So does one of the shell that starts the server.
    let fatal = stderr.rsplit_once("*** FATAL CONFIG FILE ERROR").and_then(|(_, rest)| rest.split_once('\n'));
    let lines: Vec<_> = match fatal {
        Some((_, rest)) => rest.lines().filter(|line| !line.starts_with("Reading the configuration")).collect(),
        None if stdout.trim().is_empty() => stderr.lines().next_back().into_iter().collect(),
        None => final_warnings(stdout),
    };
    let words: Vec<_> = lines.into_iter().map(str::trim).filter(|line| !line.is_empty()).map(without_secrets).collect();
    let words: String = words.join(" ").chars().take(LONGEST).collect();
    Some(words.trim_end_matches('.').to_owned()).filter(|words| !words.is_empty())
}

/// The lines of the level `warning` with which the log ends. Those that every start or clean end has are left out.
fn final_warnings(log: &str) -> Vec<&str> {
    let warnings = log.lines().rev().map_while(|line| Some(line.split_once(" # ")?.1));
    let is_routine = |line: &&str| line.starts_with("WARNING") || line.ends_with("bye bye...");
    let mut warnings: Vec<_> = warnings.take_while(|line| !is_routine(line)).take(2).collect();
    warnings.reverse();
    warnings
}

fn without_secrets(line: &str) -> String {
    if let Some(quoted) = line.strip_prefix(">>> '") {
        let name = quoted.split([' ', '\t', '\'']).next().unwrap_or_default();
        let is_secret = SECRET.iter().any(|secret| strsim::levenshtein(secret, &name.to_lowercase()) <= 2);
        let has_password = quoted.split_whitespace().any(|word| word.starts_with(['>', '<', '#']));
        return if is_secret || has_password { format!("'{name} ...':") } else { format!("'{quoted}:") };
    }
    match line.split_once("in user declaration") {
        Some((before, rest)) => {
            format!("{before}in a user declaration{}", rest.rsplit_once('\'').map_or("", |end| end.1))
        }
        None => line.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fatal(line: &str, cause: &str) -> String {
        format!(
            "\n*** FATAL CONFIG FILE ERROR (Redis 7.2.4) ***\nReading the configuration file, at line 9\n>>> '{line}'\n{cause}\n"
        )
    }

    #[test]
    fn the_latest_fault_of_the_configuration_is_quoted_without_a_password() {
        let typo = fatal("maxmemory-polcy allkeys-lru", "Bad directive or wrong number of arguments");
        assert_eq!(
            last_words("", &(fatal("older", "fault") + &typo)).unwrap(),
            "'maxmemory-polcy allkeys-lru': Bad directive or wrong number of arguments"
        );
        for line in ["user app on >hunter2 +@nope", "usr app on >hunter2", "requirepas hunter2", "MASTERAUTH hunter2 x"]
        {
            let words = last_words("", &fatal(line, "Error in user declaration '>hunter2': Syntax error")).unwrap();
            assert!(!words.contains("hunter2") && words.ends_with("Syntax error"), "{words}");
        }
    }

    #[test]
    fn a_log_speaks_only_if_it_ends_in_a_warning_that_is_not_routine() {
        let start = "7:M 1 Jan 2026 10:00:00.000 # WARNING Memory overcommit must be enabled!\n";
        let failure = "7:M 1 Jan 2026 10:00:00.001 # Can't handle RDB format version 12\n";
        assert_eq!(last_words(&format!("{start}{failure}"), "").unwrap(), "Can't handle RDB format version 12");
        for end in
            [start, "7:M 1 Jan 2026 10:00:01.000 * Ready\n", "7:M 1 Jan # Redis is now ready to exit, bye bye...\n"]
        {
            assert_eq!(last_words(&format!("{failure}{end}"), ""), None);
        }
        assert_eq!(last_words("", "sh: redis-server: not found\n").unwrap(), "sh: redis-server: not found");
    }
}
