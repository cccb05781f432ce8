//! Which nodes are in the cluster: forming, growing, shrinking, and the record of them.

mod form;
mod grow;
mod large_clusters;
mod record;
mod shrink;
mod unlike_nodes;
