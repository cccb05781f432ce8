//! Why the operator's request is refused.

use super::outages::WITH_A_COPY;
use super::waiting;
use crate::plan::Refusal;
use crate::plan::facts::Cluster;

const BY_RESTORE: &str =
    "Have it save, copy its data folder, choose the primary, and run `attache restore --missing --from COPY`";

pub fn sentence(cluster: &Cluster, refusal: Refusal) -> String {
    let name = |node| cluster.name(node);
    match refusal {
        Refusal::ForAnEarlierCluster => "it was made for an earlier cluster of this name".to_owned(),
        Refusal::Guarded(why) => waiting::condition(cluster, &why).to_string().trim_end_matches('.').to_owned(),
        Refusal::Silent(node) => format!("{} does not answer", name(node)),
        Refusal::ClaimsNoSlots(node) => format!(
            "{} is a primary that claims no slots; once they count as lost, `attache recover --accept-data-loss` gives \
             them to it, with the keys that it has",
            name(node)
        ),
        Refusal::NoLongerItsReplica { node, primary } => {
            format!("{} is no longer a replica of {}", name(node), name(primary))
        }
        Refusal::OwnsNoSlots(node) => format!("{} owns no slots", name(node)),
        Refusal::NotInSync(node) => format!("{} is not in sync; wait until it is", name(node)),
        Refusal::Surplus(node) => format!("{} is surplus or leaving, and would have to give the role back", name(node)),
        Refusal::PrimaryStillRuns(node) => format!(
            "{} does not answer the leader but still runs, so a takeover would lose writes; stop it first",
            name(node)
        ),
        Refusal::SiblingStillRuns { node, sibling } => format!(
            "{} runs but does not answer the leader, and may have writes that {} lacks; mend or stop it",
            name(sibling),
            name(node)
        ),
        Refusal::BetterReplica { node, better } => {
            format!("{} has writes that {} lacks; promote that one", name(better), name(node))
        }
        Refusal::EpochUnheard(node) => {
            format!("{} has not heard of its primary's epoch, so its takeover would lose. {BY_RESTORE}", name(node))
        }
        Refusal::NotSteppedDown(node) => {
            format!("{} is an earlier primary that has not heard of its successor. {BY_RESTORE}", name(node))
        }
        Refusal::KeysRemain(nodes) => format!(
            "{} still holds keys of these slots. {WITH_A_COPY}. To do without them, stop that node first",
            cluster.names(nodes)
        ),
        Refusal::NoOwner => {
            "no primary or empty node can take the slots; start a node, or promote a replica first".to_owned()
        }
    }
}
