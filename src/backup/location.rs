//! The name of a place for backups, or of a file there.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use object_store::path::Path;

/// A place as the operator names it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    /// Absolute, so that it means the same in a message that is read elsewhere.
    Local(PathBuf),
    S3 {
        bucket: String,
        prefix: Path,
    },
}

impl FromStr for Location {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const EXPECTED: &str = "expected a folder or s3://BUCKET/PREFIX";
        let Some((scheme, rest)) = text.split_once("://") else {
            return std::path::absolute(text).map(Self::Local).map_err(|_| EXPECTED.to_owned());
        };
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let is_name = !bucket.is_empty() && bucket.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        match (scheme.to_lowercase().as_str(), Path::parse(prefix)) {
            ("file", _) if bucket.is_empty() => rest.parse(),
            ("s3", Ok(prefix)) if is_name => Ok(Self::S3 { bucket: bucket.to_owned(), prefix }),
            _ => Err(format!("{EXPECTED}; the endpoint and the keys go in the AWS_* variables")),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(path) => path.display().fmt(f),
            Self::S3 { bucket, prefix } if prefix.as_ref().is_empty() => write!(f, "s3://{bucket}"),
            Self::S3 { bucket, prefix } => write!(f, "s3://{bucket}/{prefix}"),
        }
    }
}

impl Location {
    /// The place that holds this one, and this one's name there.
    pub(super) fn split(&self) -> Option<(Self, String)> {
        match self {
            Self::Local(path) => Some((Self::Local(path.parent()?.to_owned()), path.file_name()?.to_str()?.to_owned())),
            Self::S3 { bucket, prefix } => {
                let (parent, name) = prefix.as_ref().rsplit_once('/').unwrap_or(("", prefix.as_ref()));
                Some((Self::S3 { bucket: bucket.clone(), prefix: Path::parse(parent).ok()? }, name.to_owned()))
                    .filter(|_| !name.is_empty())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Location;

    #[test]
    fn places_are_read_as_people_type_them_and_never_hold_a_key() {
        for (text, written) in [
            ("s3://bucket", "s3://bucket"),
            ("S3://bucket/", "s3://bucket"),
            ("s3://my.bucket/a b/c/", "s3://my.bucket/a b/c"),
            ("file:///srv/backups", "/srv/backups"),
        ] {
            assert_eq!(text.parse::<Location>().unwrap().to_string(), written);
        }
        for text in
            ["", "s3://", "s3://key:secret@bucket/a", "s3://bucket/a/../b", "gs://bucket", "https://host/bucket"]
        {
            assert!(text.parse::<Location>().is_err(), "{text}");
        }
    }
}
