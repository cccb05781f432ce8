//! Commands that find out whether a user has a right. Each has the right number of arguments, so it reaches the ACL
//! check, and only reads, or has an argument that is invalid and so does nothing.

pub const WATCHING: [&str; 4] = ["INFO server", "CLUSTER INFO", "CLUSTER NODES", "CLIENT SETNAME -"];

/// What the leader's steps take.
pub const STEPS: [&str; 18] = [
    "CLUSTER ADDSLOTS -",
    "CLUSTER DELSLOTS -",
    "CLUSTER SET-CONFIG-EPOCH -",
    "CLUSTER MEET - -",
    "CLUSTER REPLICATE -",
    "CLUSTER FAILOVER -",
    "CLUSTER FORGET -",
    "CLUSTER RESET -",
    "CLUSTER SETSLOT - -",
    "CLUSTER GETKEYSINSLOT - -",
    "CLUSTER COUNTKEYSINSLOT -",
    "CLIENT LIST -",
    "CLIENT KILL ID -",
    "CLIENT PAUSE -",
    "MEMORY USAGE key -",
    "MIGRATE - - key - - -",
    // What MIGRATE runs on the target, as the agent's user.
    "SELECT -",
    "RESTORE-ASKING key - -",
];

/// What it takes to change the settings, and the users. The first of each is what the leader tries anyway.
pub const SETTINGS: [&str; 2] = ["CONFIG GET -", "CONFIG SET - -"];
pub const USERS: [&str; 6] = [
    "ACL LIST",
    "ACL SETUSER default ?",
    "ACL DELUSER default",
    "CLIENT KILL ID -",
    "CLIENT SETNAME \n",
    "INFO server",
];

/// What a replica sends. `FAILOVER` has the request for a sync refused.
pub const REPLICATING: [&str; 3] = ["PING", "REPLCONF -", "PSYNC - - FAILOVER"];
