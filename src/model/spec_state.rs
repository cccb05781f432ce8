//! Which spec to believe when the `scaling` document is missing, invalid, or back from a restore of Consul.

use super::{Condition, Reason, Record, RestoredSpec, Spec};

/// What an agent believes about the spec, after all that it has read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SpecState {
    /// The last good spec.
    pub good: Option<Spec>,
    /// The key's `ModifyIndex` at the last read; 0 when it is missing or not yet read.
    pub index: u64,
    /// The same at the last read that found the key. A restore often follows a spell in which Consul was empty.
    pub last_index: u64,
    /// Why `good` is not what the key holds now.
    pub problem: Option<Condition>,
}

impl SpecState {
    /// The last good spec, from this agent or from an earlier leader's record.
    pub fn wanted(&self, record: Option<&Record>) -> Option<Spec> {
        self.good.or_else(|| record?.spec)
    }

    /// Takes in one read of `key`: its `ModifyIndex` and value, or `None` when it is missing.
    pub fn read(&mut self, key: &str, entry: Option<(u64, &[u8])>) {
        let Some((index, bytes)) = entry else {
            let (primaries, replicas) = self.good.map_or((3, 3), |good| (good.primaries, good.replicas));
            let remedy = format!(
                "{}Write it with Terraform, or with `attache scale --primaries {primaries} --replicas {replicas}`",
                self.keeping()
            );
            (self.index, self.problem) = (0, Some(Reason::SpecMissing.blocks(format!("{key} does not exist"), remedy)));
            return;
        };
        if index == self.index {
            return;
        }
        let last = std::mem::replace(&mut self.last_index, index);
        self.index = index;
        // The document that was last read comes back: it is either the good one, or doubted as before.
        let rewound = index <= last;
        match (Spec::parse(bytes), self.good) {
            (Ok(spec), Some(keep)) if rewound && (spec.primaries < keep.primaries || spec.replicas < keep.replicas) => {
                self.share(key, RestoredSpec { index, keep });
            }
            (Ok(spec), _) => (self.good, self.problem) = (Some(spec), None),
            (Err(error), _) => {
                let remedy = format!("{}Correct the key", self.keeping());
                self.problem = Some(Reason::SpecInvalid.blocks(format!("{key}: {error}"), remedy));
            }
        }
    }

    /// The doubt that this agent has, to be passed on to agents that started after the restore.
    pub fn doubt(&self) -> Option<RestoredSpec> {
        let rewound = self.problem.as_ref().is_some_and(|problem| problem.reason == Reason::SpecRewound);
        Some(RestoredSpec { index: self.index, keep: self.good.filter(|_| rewound)? })
    }

    /// Takes on a doubt, if it is about the document that this agent last read.
    pub fn share(&mut self, key: &str, doubt: RestoredSpec) {
        if doubt.index == self.index {
            // An agent that missed the last write before the restore keeps less than the cluster was asked for.
            let keep = self.doubt().map_or(doubt.keep, |own| own.keep);
            let primaries = keep.primaries.max(doubt.keep.primaries);
            self.good = Some(Spec { primaries, replicas: keep.replicas.max(doubt.keep.replicas), ..keep });
            self.problem = Some(Reason::SpecRewound.blocks(
                format!(
                    "{key} went back to an older write, as after a restore of Consul, and would shrink the cluster"
                ),
                format!(
                    "{}Write the counts that you want again; Consul ignores a write that changes no byte",
                    self.keeping()
                ),
            ));
        }
    }

    fn keeping(&self) -> String {
        self.good.map(|spec| format!("Keeping {spec}. ")).unwrap_or_default()
    }
}
