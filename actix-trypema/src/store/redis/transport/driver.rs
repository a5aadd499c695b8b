//! The task that empties a dispatcher's queue: it sends batches, times jobs out, and reconnects.

use std::{
    pin::pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures_util::{
    FutureExt, StreamExt,
    future::{AbortHandle, BoxFuture, OptionFuture, abortable},
    stream::FuturesUnordered,
};
use redis::{Pipeline, RedisError, RedisResult, Value};
use tokio::{sync::mpsc::UnboundedSender, time::sleep};

use super::{
    batch::{self, Batch, Prelude, StepReply, parse_replies},
    endpoint::Endpoint,
    link::{Layout, Link},
    recent::Recent,
};
use crate::{
    error::BackendFailure,
    store::{
        redis::{
            connect::{Connector, ping},
            script::Packer,
        },
        remote::{AWAKE_FOR, Activity, Counted, Job, Pause},
    },
    sync::lock,
};

/// With two, Redis works on one batch while the answer to the other is handed out. A distant Redis
/// gets more, as its `Link` allows.
const CALLS_IN_FLIGHT: usize = 2;
/// How often timeouts are checked.
const TICK: Duration = Duration::from_millis(4);
/// How often an idle connection is tested, and a lost one dialled again.
const HEARTBEAT: Duration = Duration::from_millis(250);
/// The same while the store is not in use. It keeps the way to the server open.
const IDLE_HEARTBEAT: Duration = Duration::from_secs(60);
/// After this long without an answer, another connection is dialled. A stopped server, or a proxy
/// in front of one, still acknowledges TCP, so nothing else would notice.
const LONGEST_SILENCE: Duration = Duration::from_secs(1);
/// How long the calls on a replaced connection, or of a dropped backend, may still be answered.
const LINGER: Duration = Duration::from_secs(30);

type Replies = RedisResult<Vec<Value>>;

/// What the drivers of one backend share.
pub(super) struct Context {
    pub packer: Packer,
    pub activity: Arc<Activity>,
    /// It is kept only under Sentinels.
    pub recent: Mutex<Recent>,
    pub prelude: Arc<dyn Prelude>,
    /// Whether a script may touch only one key, as in a cluster or behind a sharding proxy.
    pub is_sharded: AtomicBool,
    /// Whether the URL or a redirect has said so. Anything else is probed on each new connection.
    pub is_cluster: AtomicBool,
    pub redirects: UnboundedSender<Redirect>,
}

/// Jobs that a cluster node turned away with `MOVED` or `ASK`.
pub(super) struct Redirect {
    pub jobs: Vec<Job>,
    pub from: Connector,
    pub error: RedisError,
}

impl Context {
    pub fn is_sharded(&self) -> bool {
        self.is_sharded.load(Relaxed)
    }
}

pub(super) struct Driver {
    dispatcher: Arc<Endpoint>,
    connector: Connector,
    context: Arc<Context>,
    link: Option<Link>,
    /// It answers with errors that another connection might not get, as a demoted primary does.
    is_suspect: bool,
    dial: Option<BoxFuture<'static, RedisResult<Link>>>,
    /// A worker's driver leaves it to the background one to find out whether Redis is sharded.
    is_on_worker: bool,
    last_dial: Instant,
    in_flight: Vec<InFlight>,
    calls: FuturesUnordered<BoxFuture<'static, (u64, Replies)>>,
    next_id: u64,
    last_answer: Instant,
    last_tick: Instant,
    /// The connector's, when they were last looked at.
    moves: u64,
}

struct InFlight {
    id: u64,
    /// Each with the place of its reply. A heartbeat has none.
    batches: Vec<(Batch, usize)>,
    sent: Instant,
    /// Whether its connection is still the one in use.
    is_current: bool,
    timed_out: Counted,
    abort: AbortHandle,
}

impl InFlight {
    fn jobs(&mut self) -> impl Iterator<Item = &mut Job> {
        self.batches.iter_mut().flat_map(|(batch, _)| batch.jobs())
    }
}

impl Driver {
    pub fn new(
        dispatcher: Arc<Endpoint>,
        connector: Connector,
        context: Arc<Context>,
        is_on_worker: bool,
    ) -> Self {
        let now = Instant::now();
        Self {
            dispatcher,
            dial: None,
            is_on_worker,
            connector,
            context,
            link: None,
            is_suspect: false,
            last_dial: now,
            in_flight: Vec::new(),
            calls: FuturesUnordered::new(),
            next_id: 0,
            last_answer: now,
            last_tick: now,
            moves: 0,
        }
    }

    pub async fn run(mut self) {
        let dispatcher = Arc::clone(&self.dispatcher);
        let mut tick = pin!(sleep(TICK));
        let mut is_idle = false;
        self.start_dial();
        loop {
            tokio::select! {
                biased;
                Some((id, replies)) = self.calls.next() => self.receive(id, replies),
                Some(result) = OptionFuture::from(self.dial.as_mut()) => self.connected(result),
                () = &mut tick => {
                    let Some(has_work) = self.tick() else { return };
                    is_idle = !has_work;
                    let pause = if is_idle { HEARTBEAT } else { TICK };
                    tick.as_mut().reset((Instant::now() + pause).into());
                }
                () = dispatcher.wake.notified() => {
                    if std::mem::take(&mut is_idle) {
                        tick.as_mut().reset((Instant::now() + TICK).into());
                    }
                }
            }
            self.send_waiting();
        }
    }

    fn current(&self) -> impl Iterator<Item = &InFlight> {
        self.in_flight.iter().filter(|call| call.is_current)
    }

    fn send_waiting(&mut self) {
        if self.link.as_ref().is_some_and(|link| link.connection.is_closed()) {
            self.replace_link(None);
        }
        loop {
            let mut state = self.dispatcher.state();
            let Some(link) = &self.link else {
                let is_awaited = state.queue.iter().any(|job| !job.is_late);
                drop(state);
                if is_awaited {
                    self.start_dial();
                }
                return;
            };
            let free = CALLS_IN_FLIGHT - self.current().take(CALLS_IN_FLIGHT).count();
            let has_room = |oldest: &InFlight| link.has_room(state.jobs_in_flight, oldest.sent);
            // A primary that is being replaced goes on taking writes, which are then lost.
            let is_leaving = link.moves != self.connector.moves()
                || self.connector.failover().is_some_and(|it| it.is_under_way);
            let pause = if is_leaving { Pause::Billed } else { state.pause() };
            if !state.queue.is_ready(pause)
                || (free == 0 && !self.current().next().is_some_and(has_room))
            {
                return;
            }
            let mut batch = Batch::take(&mut state.queue, pause, free.max(1));
            let (is_sharded, mut commands) = (self.context.is_sharded(), Pipeline::new());
            if is_sharded {
                batch.turn_back_stacks();
            }
            batch.jobs().for_each(|job| state.note_sent(job));
            drop(state);
            let batches = if is_sharded {
                batch.split()
            } else {
                batch.add_prelude(&*self.context.prelude, &mut commands);
                vec![batch]
            };
            let add = |batch: Batch| {
                batch.add_call(&self.context.packer, &mut commands);
                (batch, commands.len() - 1)
            };
            let batches = batches.into_iter().map(add).collect();
            if !commands.is_empty() {
                self.send(batches, commands);
            }
        }
    }

    fn send(&mut self, batches: Vec<(Batch, usize)>, commands: Pipeline) {
        let Some(connection) = self.link.as_ref().map(|link| link.connection.clone()) else {
            return;
        };
        self.next_id += 1;
        let id = self.next_id;
        let (call, abort) = abortable(batch::send(connection, commands));
        let timed_out = |_| Err(std::io::Error::from(std::io::ErrorKind::TimedOut).into());
        self.calls.push(call.map(move |replies| (id, replies.unwrap_or_else(timed_out))).boxed());
        self.in_flight.push(InFlight {
            id,
            batches,
            sent: Instant::now(),
            is_current: true,
            timed_out: Counted::new(),
            abort,
        });
    }

    fn receive(&mut self, id: u64, mut replies: Replies) {
        let Some(index) = self.in_flight.iter().position(|call| call.id == id) else { return };
        let InFlight { batches, is_current, sent, .. } = self.in_flight.remove(index);
        if let (Some(link), true, Ok(_)) = (&mut self.link, is_current, &replies) {
            self.last_answer = Instant::now();
            link.round_trip = link.round_trip.min(self.last_answer - sent);
        } else if is_current {
            self.replace_link(None);
        }
        self.dispatcher.state().breakers.allow_probes();
        if let (Ok(replies), Some((_, first))) = (&replies, batches.first()) {
            for error in replies[..*first].iter().filter_map(|it| it.clone().extract_error().err())
            {
                self.context.prelude.note_error(&error);
            }
        }
        // The calls that are lost with one connection count as one.
        let mut counted = (is_current || replies.is_ok()).then(Counted::new);
        for (batch, place) in batches {
            let reply = replies.as_mut().map_err(|error| error.clone());
            let reply = reply.and_then(|all| parse_replies(std::mem::take(&mut all[place])));
            self.is_suspect |= self.finish(batch, reply, counted.as_mut()) && is_current;
        }
    }

    /// Returns whether the reply is an error that another connection might not get.
    fn finish(
        &self,
        mut batch: Batch,
        reply: RedisResult<Vec<StepReply>>,
        counted: Option<&mut Counted>,
    ) -> bool {
        let mut state = self.dispatcher.state();
        match reply {
            Err(error) if error.code() == Some("CROSSSLOT") && batch.has_several_keys() => {
                self.context.is_sharded.store(true, Relaxed);
                batch.jobs().for_each(|job| state.note_landed(job));
                batch.into_jobs().for_each(|job| state.queue.push(job));
                return false;
            }
            Err(error) if error.redirect_node().is_some() => {
                self.context.is_sharded.store(true, Relaxed);
                self.context.is_cluster.store(true, Relaxed);
                batch.jobs().for_each(|job| state.note_landed(job));
                let (jobs, from) = (batch.into_jobs().collect(), self.connector.clone());
                let _ = self.context.redirects.send(Redirect { jobs, from, error });
                return false;
            }
            _ => {}
        }
        let error = reply
            .as_ref()
            .map_or_else(Some, |steps| steps.iter().find_map(|(_, error)| error.as_ref()));
        let is_suspect = error.is_some_and(|error| error.code() != Some("OOM"));
        if let Some(counted) = counted {
            let failure = reply.as_ref().err().cloned().map(BackendFailure::from);
            batch.jobs().for_each(|job| state.breakers.record(job, failure.as_ref(), counted));
        }
        drop(state);
        let deliveries = batch.deliveries(reply);
        if self.connector.failover().is_some() {
            let billed = deliveries.iter().filter(|(job, it)| job.is_billed() && it.is_saved(job));
            billed.for_each(|(job, _)| lock(&self.context.recent).note(&job.orders));
        }
        self.dispatcher.finish(deliveries);
        is_suspect
    }

    /// Under Sentinels, logs what a replaced primary may not have passed on.
    fn watch_failover(&mut self) {
        let Some(failover) = self.connector.failover().filter(|_| !self.is_on_worker) else {
            return;
        };
        let moves = self.connector.moves();
        if std::mem::replace(&mut self.moves, moves) == moves {
            lock(&self.context.recent).confirm(failover.calm_at.min(self.last_answer));
        } else {
            lock(&self.context.recent).report();
        }
    }

    fn start_dial(&mut self) {
        if self.dial.is_none() {
            let probes = !self.is_on_worker && !self.context.is_cluster.load(Relaxed);
            let root = probes.then(|| self.context.packer.root.clone());
            self.dial = Some(Link::dial(self.connector.clone(), root).boxed());
            self.last_dial = Instant::now();
        }
    }

    fn connected(&mut self, result: RedisResult<Link>) {
        self.dial = None;
        let dialled = result.as_ref().map(|link| link.connection.clone()).map_err(Clone::clone);
        match result {
            Ok(link) => self.replace_link(Some(link)),
            Err(_) if self.link.is_some() => return,
            Err(error) => {
                let failure = BackendFailure::from(error);
                self.dispatcher.state().fail_waiting(|job| (!job.is_late).then(|| failure.clone()));
            }
        }
        if !self.is_on_worker {
            self.dispatcher.state().breakers.allow_probes();
        }
        self.dispatcher.dialled.send_replace(Some(dialled));
    }

    /// The calls on the old connection may still be answered, but hold nothing up.
    fn replace_link(&mut self, link: Option<Link>) {
        let layout = link.as_ref().and_then(|link| link.layout);
        if let Some(layout) = layout.filter(|_| !self.context.is_cluster.load(Relaxed)) {
            self.context.is_sharded.store(layout != Layout::Whole, Relaxed);
        }
        self.dispatcher.state().is_connected = link.is_some();
        self.link = link;
        self.is_suspect = layout == Some(Layout::Unknown);
        self.in_flight.iter_mut().for_each(|call| call.is_current = false);
    }

    /// Time in which this thread was kept from running, as by a handler that blocks its worker, is
    /// not Redis's.
    fn discount_delay(&mut self, now: Instant) {
        if now < self.last_tick + 2 * TICK {
            return;
        }
        let mut state = self.dispatcher.state();
        let sent = self.in_flight.iter_mut().flat_map(InFlight::jobs);
        for job in state.queue.iter_mut().chain(sent) {
            job.queued += now.saturating_duration_since(job.queued.max(self.last_tick) + 2 * TICK);
        }
    }

    fn end(&mut self) {
        self.dispatcher.report_owed();
        for job in self.in_flight.iter_mut().flat_map(InFlight::jobs) {
            job.report_loss("its call got no answer");
        }
    }

    /// Returns whether there is work, or `None` once the driver is to end.
    fn tick(&mut self) -> Option<bool> {
        let now = Instant::now();
        self.discount_delay(now);
        self.watch_failover();
        // Deadlines are held against the tick before. If this thread was kept from running, what
        // Redis answered meanwhile has then been read.
        let (last_answer, before) = (self.last_answer, std::mem::replace(&mut self.last_tick, now));
        let mut state = self.dispatcher.state();
        state.fail_waiting(|job| job.overdue(last_answer, before));
        let mut has_work = !state.queue.is_empty();
        for call in &mut self.in_flight {
            // Answers on another connection bring this call no nearer to its own.
            let last_answer = if call.is_current { last_answer } else { call.sent };
            has_work |= !call.batches.is_empty();
            let jobs = call.batches.iter_mut().flat_map(|(batch, _)| batch.jobs());
            state.time_out(jobs, |job| job.overdue(last_answer, before), &mut call.timed_out);
            if !call.is_current && now > call.sent + LINGER {
                call.abort.abort();
            }
        }
        let is_unused = self.is_on_worker && now > last_answer + AWAKE_FOR;
        let has_lingered = state.closed_at.is_some_and(|time| now > time + LINGER);
        if has_lingered || (!has_work && (is_unused || state.closed_at.is_some())) {
            state.is_connected = false;
            drop(state);
            self.end();
            return None;
        }
        drop(state);

        let oldest = self.current().next().map(|call| call.sent);
        let is_silent = oldest.is_some_and(|sent| now > sent.max(last_answer) + LONGEST_SILENCE);
        let is_outdated = self.link.as_ref().is_none_or(|it| it.moves != self.connector.moves());
        let is_asleep = self.context.activity.is_asleep();
        let needs_another = is_outdated || (self.is_suspect && !is_asleep) || is_silent;
        let heartbeat = if is_asleep { IDLE_HEARTBEAT } else { HEARTBEAT / 2 };
        if needs_another && now >= self.last_dial + HEARTBEAT {
            self.start_dial();
        } else if oldest.is_none() && !self.is_on_worker && now >= last_answer + heartbeat {
            self.send(Vec::new(), ping());
        }
        Some(has_work || last_answer > before)
    }
}
