//! Gives a type one text form, for messages and for JSON alike.

/// Displays a type as it is serialized: a string as it is, and an enum by the name of its variant.
macro_rules! display_as_serialized {
    ($type:ty) => {
        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                serde::Serialize::serialize(self, f)
            }
        }
    };
}

/// Serializes a type by its `Display`, and reads it back by its `FromStr`.
macro_rules! serialize_as_displayed {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}

pub(crate) use {display_as_serialized, serialize_as_displayed};

/// The first few items and a count of the rest, so that a message stays short in a large cluster.
pub fn list<T>(items: Vec<T>, name: impl Fn(T) -> String) -> String {
    const SHOWN: usize = 4;
    let rest = items.len().saturating_sub(SHOWN);
    let shown = items.into_iter().take(SHOWN).map(name).collect::<Vec<_>>().join(", ");
    if rest == 0 { shown } else { format!("{shown} and {rest} more") }
}
