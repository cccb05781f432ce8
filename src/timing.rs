//! The durations that depend on each other, with their relations asserted. Any other stands beside its use.

use std::time::Duration;

// A planned failover.

/// How long the replica has to catch up while writes are held.
pub const CATCH_UP: Duration = Duration::from_millis(700);
/// Writes are held no longer than this unless the promotion is sent, even if this agent dies.
pub const BRIEF_HOLD: Duration = Duration::from_millis(900);
/// For how long a last look counts. An agent that has stalled for longer sends nothing, and looks again.
pub const LOOK_COUNTS: Duration = Duration::from_secs(1);
/// A failover sends a command at least every second. One that has not for this long is frozen or cut off.
pub const ABANDONED: Duration = Duration::from_secs(3);
/// Redis gives up a manual failover, and a forced election, after this.
pub const MANUAL_FAILOVER: Duration = Duration::from_secs(5);
/// The promotion is not sent with less of the hold left: an election may be needed first, and the primary must hear of it.
pub const LEAST_HOLD_LEFT: Duration = Duration::from_secs(8);
/// From just before the promotion. It is renewed until the primary has stepped down, and is as long as Redis's own.
pub const LONG_HOLD: Duration = Duration::from_secs(10);
/// A `CLIENT PAUSE` that is longer than this is none of attache's.
pub const LONG_PAUSE: Duration = Duration::from_secs(11);

const _: () = assert!(ascend(&[CATCH_UP, BRIEF_HOLD, ABANDONED, LONG_HOLD, LONG_PAUSE]));
// A promotion is sent before others may take its failover for abandoned, and an election ends before its hold does.
const _: () = assert!(ascend(&[LOOK_COUNTS, ABANDONED]) && ascend(&[MANUAL_FAILOVER, LEAST_HOLD_LEFT, LONG_HOLD]));

// The leader's lock.

/// The leader writes its sign of life this often.
pub const PULSE_EVERY: Duration = Duration::from_secs(4);
/// An agent renews its session this often.
pub const RENEW_EVERY: Duration = Duration::from_secs(3);
/// A second under a session's TTL: for a command that is on its way, and for clocks that run at different speeds.
pub const LEASE: Duration = Duration::from_secs(9);
/// Consul keeps a session for at least this long after a renewal, and for up to twice as long.
pub const SESSION_TTL: Duration = Duration::from_secs(10);

// One pulse or renewal may be lost without ending the lease, and the lease ends before Consul can free the lock.
const _: () = assert!(ascend(&[PULSE_EVERY.saturating_mul(2), LEASE, SESSION_TTL]));
const _: () = assert!(ascend(&[RENEW_EVERY.saturating_mul(2), LEASE]));

// A stop.

/// The leader has this long to hand over, and the agents that are stopped together to say so. Then the agent acts.
pub const LEADERS_TURN: Duration = Duration::from_millis(300);
/// A failover that has waited longer than this for its moves is planned anew, since its replica may be stopping by then.
pub const PLAN_LASTS: Duration = Duration::from_millis(400);
/// A stopping agent stays this long after its node was last needed: for the leader to hear of it, for a promotion
/// already under way to show, and for clients to be redirected.
pub const LINGER: Duration = Duration::from_millis(600);

const _: () = assert!(ascend(&[LEADERS_TURN, LINGER]) && ascend(&[PLAN_LASTS, LINGER]));

// A node that has given its slots away. Some clients mend their map one slot at a time, and valkey-glide reads it anew
// only every 15 to 60 s. Until then they need the node's `MOVED`, in place of `CLUSTERDOWN` or a closed connection.

/// Its clients have gone when it has redirected none for this long.
pub const CLIENTS_GONE: Duration = Duration::from_secs(3);
/// Those that still come after this long never learn.
pub const LONGEST_REDIRECTING: Duration = Duration::from_secs(65);

// The leader's rounds and its status.

/// The longest wait between two of the leader's rounds.
pub const ROUND_AT_REST: Duration = Duration::from_secs(2);
/// A primary that went on for longer than this after it was last read may have taken any number of writes.
pub const UNSEEN_AT_MOST: Duration = Duration::from_secs(4);
/// A leader rewrites its status at least this often.
pub const HEARTBEAT: Duration = Duration::from_secs(5);
/// A status that is older than this has no leader behind it.
pub const STALE_AFTER: Duration = Duration::from_secs(15);

const _: () = assert!(ascend(&[ROUND_AT_REST, HEARTBEAT, STALE_AFTER]));
// Otherwise a leader at rest could never prove a dead primary's replica fresh.
const _: () = assert!(ascend(&[ROUND_AT_REST, UNSEEN_AT_MOST]));
// Otherwise it could take clients for gone between two of its looks.
const _: () = assert!(ascend(&[ROUND_AT_REST, CLIENTS_GONE, LONGEST_REDIRECTING]));

/// Each is shorter than the next.
const fn ascend(spans: &[Duration]) -> bool {
    match spans {
        [first, rest @ ..] if let [second, ..] = rest => first.as_millis() < second.as_millis() && ascend(rest),
        _ => true,
    }
}
