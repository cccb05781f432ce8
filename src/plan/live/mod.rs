//! Changes of settings and users, which each agent makes on its own node. The leader only says how far one may spread.

pub mod lag;
pub mod rollout;
