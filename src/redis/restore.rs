//! The commands that put a backup's keys and functions into a node.

use redis::Value;

use super::{Connection, Dump, Error, Fault};

/// What to do with a key or a library that the node has already.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Existing {
    Keep,
    Replace,
}

impl Connection {
    pub async fn select(&self, database: u32) -> Result<(), Error> {
        self.call(redis::cmd("SELECT").arg(database)).await
    }

    /// Writes keys into the selected database, and gives the number that were kept as they are.
    pub async fn restore(&self, dumps: &[Dump], existing: Existing) -> Result<u64, Error> {
        let mut commands = redis::Pipeline::with_capacity(dumps.len());
        for Dump { name, payload, expires_at } in dumps {
            commands.cmd("RESTORE").arg(name).arg(expires_at.map_or(0, |at| at.0)).arg(payload).arg("ABSTTL");
            commands.arg((existing == Existing::Replace).then_some("REPLACE"));
        }
        let mut kept = 0;
        for reply in self.pipeline(&commands).await? {
            match reply {
                Value::ServerError(error) if error.code() == "BUSYKEY" => kept += 1,
                reply => self.decode(reply)?,
            }
        }
        Ok(kept)
    }

    pub async fn load_library(&self, code: &[u8], existing: Existing) -> Result<(), Error> {
        let replace = (existing == Existing::Replace).then_some("REPLACE");
        match self.call(redis::cmd("FUNCTION").arg("LOAD").arg(replace).arg(code)).await {
            Err(Error { fault: Fault::Reply { detail, .. }, .. })
                if replace.is_none() && detail.contains("already exists") =>
            {
                Ok(())
            }
            outcome => outcome,
        }
    }
}
