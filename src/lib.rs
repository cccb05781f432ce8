//! A sidecar that runs Redis Cluster on Nomad.
