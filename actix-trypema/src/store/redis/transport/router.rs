//! Leads each job to the server that has its key: the only one, or a node of a cluster.
//!
//! The redis crate's cluster client cannot follow a redirect without also repeating calls whose fate
//! is unknown. Told not to, it stays with a stopped primary, and when it does refresh its map, every
//! shard waits for that primary to time out. So each node has a dispatcher of its own here.

use std::{
    sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, atomic::Ordering::Relaxed},
    time::Duration,
};

use redis::{Cmd, FromRedisValue, Pipeline, RedisError, Value};
use tokio::{
    runtime::Handle,
    sync::{Notify, mpsc},
    time::{sleep, timeout},
};

use super::{
    batch::Prelude,
    driver::{Context, Driver, Redirect},
    endpoint::Endpoint,
    workers::Workers,
};
use crate::{
    error::BackendFailure,
    store::{
        redis::{
            connect::{Connector, url::Seeds},
            script::Packer,
        },
        remote::{Activity, COMMAND_TIMEOUT, Delivery, Dispatcher, Job},
    },
};

const HASH_SLOTS: u16 = 16_384;
/// How often a cluster is asked for its map, which is how a failover is noticed.
const REFRESH_PAUSE: Duration = Duration::from_millis(500);
const REFRESH_TIMEOUT: Duration = Duration::from_millis(300);
const MAX_REDIRECTS: u8 = 5;
const RESCUE_PAUSE: Duration = Duration::from_millis(250);

pub struct Router {
    runtime: &'static Handle,
    context: Arc<Context>,
    map: RwLock<Map>,
    /// How many of the first nodes came from the URL.
    seeds: usize,
    /// Told when the map is known to be wrong.
    is_outdated: Notify,
    workers: Workers,
}

#[derive(Default)]
struct Map {
    nodes: Vec<Node>,
    /// The last hash slot of each range, in order, and its primary. Empty for one server.
    ranges: Vec<(u16, Node)>,
}

#[derive(Clone)]
struct Node {
    connector: Connector,
    dispatcher: Arc<Endpoint>,
}

impl Router {
    /// Returns the task that follows redirects, the cluster's map and the Sentinels.
    pub fn start(
        runtime: &'static Handle,
        seeds: Seeds,
        packer: Packer,
        activity: Arc<Activity>,
        prelude: Arc<dyn Prelude>,
    ) -> (Arc<Self>, impl Future<Output = ()> + use<>) {
        let (redirects, redirected) = mpsc::unbounded_channel();
        let [is_sharded, is_cluster] = [seeds.is_cluster; 2].map(Into::into);
        let context = Arc::new(Context {
            packer,
            activity,
            recent: Mutex::default(),
            prelude,
            is_sharded,
            is_cluster,
            redirects,
        });
        let mut router = Self {
            runtime,
            context,
            map: RwLock::default(),
            seeds: 0,
            is_outdated: Notify::new(),
            workers: Workers::default(),
        };
        seeds.connectors.into_iter().for_each(|connector| drop(router.node(connector)));
        let count = router.map().nodes.len();
        router.seeds = count;
        if seeds.is_cluster {
            router.is_outdated.notify_one();
        }
        let router = Arc::new(router);
        (Arc::clone(&router), async move {
            let Node { connector, dispatcher } = router.map().nodes[0].clone();
            let rescue = async {
                loop {
                    sleep(RESCUE_PAUSE).await;
                    router.workers.rescue(&dispatcher);
                }
            };
            let redirects = router.follow_redirects(redirected);
            tokio::join!(redirects, router.follow_map(), connector.watch(), rescue);
        })
    }

    pub fn submit(&self, job: Job) -> Result<(), BackendFailure> {
        self.map().owner(&self.context.packer, &job).submit(job)
    }

    /// On one server, the jobs travel in one batch.
    pub fn submit_together(&self, jobs: Vec<Job>) -> Vec<Result<(), BackendFailure>> {
        if self.is_sharded() {
            return jobs.into_iter().map(|job| self.submit(job)).collect();
        }
        self.map().nodes[0].dispatcher.submit_together(jobs)
    }

    /// Runs a command on the server that has `key`, outside any batch.
    pub async fn query<T: FromRedisValue>(
        &self,
        key: &str,
        command: &Cmd,
    ) -> Result<T, BackendFailure> {
        let follow = async {
            let (mut node, mut commands) = (self.map().node(key).clone(), Pipeline::new());
            for redirects in 0.. {
                let mut connection = node.dispatcher.connection().await?;
                let reply = connection.send(commands.add_command(command.clone())).await?.pop();
                let error = match reply.unwrap_or(Value::Nil).extract_error() {
                    Ok(value) => return Ok(T::from_redis_value(value).map_err(RedisError::from)?),
                    Err(error) => error,
                };
                commands.clear();
                if error.code() == Some("ASK") {
                    commands.cmd("ASKING");
                }
                let target = self.redirected(&node.connector, &error);
                node = target.filter(|_| redirects < MAX_REDIRECTS).ok_or(error)?;
            }
            Err(BackendFailure::lost())
        };
        timeout(COMMAND_TIMEOUT, follow)
            .await
            .unwrap_or(Err(BackendFailure::Timeout(COMMAND_TIMEOUT)))
    }

    /// What every key starts with.
    pub fn root(&self) -> &str {
        &self.context.packer.root
    }

    /// Equal for keys on one node of a cluster. `None` where the shards are not known.
    pub fn shard(&self, key: &str) -> Option<usize> {
        let map = self.map();
        (!map.ranges.is_empty()).then(|| Arc::as_ptr(&map.node(key).dispatcher).addr())
    }

    /// Whether a job may have only one key.
    pub fn is_sharded(&self) -> bool {
        self.context.is_sharded()
    }

    /// For a decision that no later job must follow. `may_block` says that its caller might wait for it
    /// by blocking this thread.
    pub fn submit_from_worker(&self, job: Job, may_block: bool) -> Result<(), BackendFailure> {
        let own = match &self.map().nodes[0] {
            Node { connector: Connector::Manager(_), .. } => None,
            _ if self.context.is_sharded() => None,
            node => self.workers.idle(&node.dispatcher, &node.connector, &self.context, may_block),
        };
        match own {
            Some(dispatcher) => dispatcher.submit(job),
            None => self.submit(job),
        }
    }

    /// The way to the first server of the URL.
    pub fn first_connector(&self) -> Connector {
        self.map().nodes[0].connector.clone()
    }

    /// The first is the first server of the URL.
    pub fn dispatchers(&self) -> Vec<Arc<Endpoint>> {
        self.map().nodes.iter().map(|node| Arc::clone(&node.dispatcher)).collect()
    }

    pub fn any(&self, holds: &dyn Fn(&Dispatcher) -> bool) -> bool {
        self.map().nodes.iter().any(|node| holds(&node.dispatcher))
    }

    /// Whether it is a cluster whose map is still unknown.
    pub fn lacks_map(&self) -> bool {
        self.context.is_cluster.load(Relaxed) && self.map().ranges.is_empty()
    }

    fn map(&self) -> RwLockReadGuard<'_, Map> {
        self.map.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn node(&self, connector: Connector) -> Node {
        let nodes = &mut self.map.write().unwrap_or_else(PoisonError::into_inner).nodes;
        if let Some(known) =
            nodes.iter().find(|node| node.connector.address() == connector.address())
        {
            return known.clone();
        }
        let dispatcher = Arc::<Endpoint>::default();
        let driver = Driver::new(
            Arc::clone(&dispatcher),
            connector.clone(),
            Arc::clone(&self.context),
            false,
        );
        self.runtime.spawn(driver.run());
        nodes.push(Node { connector, dispatcher });
        nodes[nodes.len() - 1].clone()
    }

    /// A redirected call did not run, so sending it on charges nothing twice.
    async fn follow_redirects(&self, mut redirected: mpsc::UnboundedReceiver<Redirect>) {
        while let Some(Redirect { jobs, from, error }) = redirected.recv().await {
            let (target, is_moving) = (self.redirected(&from, &error), error.code() == Some("ASK"));
            for mut job in jobs {
                job.is_moving = is_moving;
                job.redirects += 1;
                match &target {
                    Some(node) if job.redirects <= MAX_REDIRECTS => node.dispatcher.forward(job),
                    Some(node) if job.is_amendment() => {
                        node.dispatcher.state().owe(job, error.clone().into());
                    }
                    None if job.is_amendment() => job.report_loss("it could not be sent on"),
                    _ => job.finish(Delivery::Failed(error.clone().into())),
                }
            }
        }
    }

    /// The node that the error names, if it is a redirect.
    fn redirected(&self, from: &Connector, error: &RedisError) -> Option<Node> {
        let (host, port) = error.redirect_node()?.0.rsplit_once(':')?;
        if error.code() != Some("ASK") {
            self.is_outdated.notify_one();
        }
        Some(self.node(from.node(host.trim_matches(['[', ']']), port.parse().ok()?)?))
    }

    /// One server never redirects, so its map is never asked for.
    async fn follow_map(&self) {
        self.is_outdated.notified().await;
        let mut turn = 0;
        loop {
            while self.context.activity.is_asleep() {
                sleep(REFRESH_PAUSE / 5).await;
            }
            let node = {
                let map = self.map();
                map.nodes[turn % map.nodes.len()].clone()
            };
            turn += 1;
            if let Ok(Some(ranges)) = timeout(REFRESH_TIMEOUT, hash_slot_ranges(&node)).await {
                self.install(ranges);
                let _ = timeout(REFRESH_PAUSE, self.is_outdated.notified()).await;
            }
            sleep(REFRESH_PAUSE / 25).await;
        }
    }

    fn install(&self, ranges: Vec<(u16, Connector)>) {
        let ranges =
            ranges.into_iter().map(|(last, connector)| (last, self.node(connector))).collect();
        let mut map = self.map.write().unwrap_or_else(PoisonError::into_inner);
        map.ranges = ranges;
        for (index, node) in std::mem::take(&mut map.nodes).into_iter().enumerate() {
            let is_primary =
                map.ranges.iter().any(|(_, it)| Arc::ptr_eq(&it.dispatcher, &node.dispatcher));
            if !is_primary {
                // What waits for a failed primary goes to the replica that took its place.
                for job in node.dispatcher.take_waiting() {
                    map.owner(&self.context.packer, &job).forward(job);
                }
            }
            if is_primary || index < self.seeds {
                map.nodes.push(node);
            } else {
                node.dispatcher.close();
            }
        }
    }
}

impl Map {
    fn owner(&self, packer: &Packer, job: &Job) -> &Endpoint {
        if self.ranges.is_empty() {
            return &self.nodes[0].dispatcher;
        }
        &self.node(&packer.key(&job.orders[0])).dispatcher
    }

    fn node(&self, key: &str) -> &Node {
        let hash_slot = hash_slot(key);
        let range = self.ranges.get(self.ranges.partition_point(|(last, _)| *last < hash_slot));
        match range.or(self.ranges.last()) {
            Some((_, node)) => node,
            None => &self.nodes[0],
        }
    }
}

/// Only a prefix can hold a hash tag, and it would put all clients in one hash slot.
fn hash_slot(key: &str) -> u16 {
    let tag = key.split_once('{').and_then(|(_, rest)| rest.split_once('}')).map(|(tag, _)| tag);
    let hashed = tag.filter(|tag| !tag.is_empty()).unwrap_or(key);
    crc16::State::<crc16::XMODEM>::calculate(hashed.as_bytes()) % HASH_SLOTS
}

async fn hash_slot_ranges(node: &Node) -> Option<Vec<(u16, Connector)>> {
    let mut connection = node.dispatcher.connection().await.ok()?;
    let reply: Vec<Vec<Value>> = connection.query(redis::cmd("CLUSTER").arg("SLOTS")).await.ok()?;
    let range = |range: &Vec<Value>| {
        let [_, last, Value::Array(primary), ..] = &range[..] else { return None };
        let host: Option<String> = redis::from_redis_value_ref(primary.first()?).ok()?;
        let port = redis::from_redis_value_ref(primary.get(1)?).ok()?;
        let connector = node.connector.node(&host.unwrap_or_default(), port)?;
        Some((redis::from_redis_value_ref(last).ok()?, connector))
    };
    let mut ranges: Vec<_> = reply.iter().map(range).collect::<Option<_>>()?;
    ranges.sort_by_key(|(last, _)| *last);
    Some(ranges).filter(|ranges| !ranges.is_empty())
}
