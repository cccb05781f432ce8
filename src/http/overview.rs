//! Reads the cluster's status and history from Consul, only when asked, and once for all who ask at about one time.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use tokio::time::{Instant, timeout};

use crate::clock;
use crate::consul::Store;
use crate::model::History;
use crate::report::{Report, Stale};

/// How long a read may take, and for how long after its start it is given to others too.
const SPAN: Duration = Duration::from_secs(1);

/// What Consul holds about the cluster.
#[derive(Clone)]
pub(super) struct Overview {
    /// Or why there is none.
    pub report: Result<Report, String>,
    pub history: Arc<History>,
    /// The last report that could be read, if this one could not.
    pub earlier: Option<Report>,
}

type Read = Shared<BoxFuture<'static, Overview>>;

/// The latest read, finished or not.
pub struct OverviewCache {
    store: Store,
    latest: Mutex<Option<(Instant, Read)>>,
}

impl OverviewCache {
    pub fn new(store: Store) -> Self {
        Self { store, latest: Mutex::default() }
    }

    pub(super) fn read(&self) -> Read {
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        let last = latest.take_if(|(started, _)| started.elapsed() >= SPAN).and_then(|(_, read)| read.now_or_never());
        let earlier = last.and_then(|last| last.report.ok().or(last.earlier));
        latest.get_or_insert_with(|| (Instant::now(), fetch(self.store.clone(), earlier).boxed().shared())).1.clone()
    }
}

async fn fetch(store: Store, earlier: Option<Report>) -> Overview {
    let earlier =
        earlier.map(|last| Report { stale: Some(Stale::Unread), ..Report::first_hand(last.status, clock::now()) });
    let failed = |why| Overview { report: Err(why), history: Arc::default(), earlier };
    let contents = match timeout(SPAN, store.contents(0)).await {
        Ok(Ok(contents)) => contents,
        Ok(Err(error)) => return failed(error.to_string()),
        Err(_) => return failed("Consul did not answer in time".to_owned()),
    };
    let report = Report::stored(&contents, clock::now()).ok_or_else(|| {
        let unreadable = contents.status.error().or(contents.leader.error());
        unreadable.map_or_else(|| "no leader has published a status".to_owned(), ToString::to_string)
    });
    Overview { report, history: Arc::new(contents.history.value.ok().flatten().unwrap_or_default()), earlier: None }
}
