//! Events in which a hasty repair would do more harm than Redis alone: attache waits, and says what it sees.

mod chaos;
mod lost_shards;
mod manual_changes;
mod only_copy;
mod other_clusters;
