//! The task that empties a dispatcher's queue: it sends batches, times jobs out, and reconnects.

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{
    FutureExt, StreamExt,
    future::{AbortHandle, BoxFuture, OptionFuture, abortable},
    stream::FuturesUnordered,
};
use redis::{Pipeline, RedisResult, Value};
use tokio::time::sleep;

use super::{
    batch::{self, Batch, Reply},
    connection::{Connection, Connector, ping},
    dispatcher::Dispatcher,
    import::Import,
    job::Job,
};
use crate::error::BackendFailure;

/// With two, Redis works on one batch while the answer to the other is handed out.
const MAX_IN_FLIGHT: usize = 2;
/// How often timeouts are checked.
const TICK: Duration = Duration::from_millis(4);
/// How often an idle connection is tested, and a lost one dialled again.
const HEARTBEAT: Duration = Duration::from_millis(250);
/// After this long without an answer, another connection is dialled. A stopped server, or a proxy
/// in front of one, still acknowledges TCP, so nothing else would notice.
const LONGEST_SILENCE: Duration = Duration::from_secs(1);
/// How long the calls on a replaced connection, or of a dropped backend, may still be answered.
const LINGER: Duration = Duration::from_secs(30);

type Replies = RedisResult<Vec<Value>>;

pub(super) struct Driver {
    dispatcher: Arc<Dispatcher>,
    connector: Connector,
    root: Arc<str>,
    import: Arc<Import>,
    connection: Option<Connection>,
    /// It answers with errors that another connection might not get, as a demoted primary does.
    is_suspect: bool,
    dial: Option<BoxFuture<'static, RedisResult<Connection>>>,
    last_dial: Instant,
    in_flight: Vec<InFlight>,
    calls: FuturesUnordered<BoxFuture<'static, (u64, Replies)>>,
    next_id: u64,
    last_answer: Instant,
    last_tick: Instant,
}

struct InFlight {
    id: u64,
    batch: Batch,
    sent: Instant,
    /// Whether its connection is still the one in use.
    is_current: bool,
    abort: AbortHandle,
}

impl Driver {
    pub fn new(
        dispatcher: Arc<Dispatcher>,
        connector: Connector,
        root: Arc<str>,
        import: Arc<Import>,
    ) -> Self {
        let now = Instant::now();
        Self {
            dispatcher,
            dial: Some(connector.clone().dial().boxed()),
            connector,
            root,
            import,
            connection: None,
            is_suspect: false,
            last_dial: now,
            in_flight: Vec::new(),
            calls: FuturesUnordered::new(),
            next_id: 0,
            last_answer: now,
            last_tick: now,
        }
    }

    pub async fn run(mut self) {
        let dispatcher = Arc::clone(&self.dispatcher);
        let mut tick = pin!(sleep(TICK));
        let mut is_idle = false;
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
        if self.connection.is_none() {
            if self.dispatcher.state().queue.iter().any(|job| !job.is_late) {
                self.start_dial();
            }
            return;
        }
        while self.current().count() < MAX_IN_FLIGHT {
            let mut state = self.dispatcher.state();
            if state.queue.is_empty() {
                return;
            }
            let mut batch = Batch::take(&mut state.queue);
            state.amendments_in_flight += batch.jobs().filter(|job| job.is_amendment()).count();
            drop(state);
            let mut commands = Pipeline::new();
            self.import.prepare(batch.operations(), &mut commands);
            commands.add_command(batch.call(&self.root));
            self.send(batch, commands);
        }
    }

    fn send(&mut self, batch: Batch, commands: Pipeline) {
        let Some(connection) = self.connection.clone() else { return };
        self.next_id += 1;
        let id = self.next_id;
        let (call, abort) = abortable(batch::send(connection, commands));
        let timed_out = |_| Err(std::io::Error::from(std::io::ErrorKind::TimedOut).into());
        self.calls.push(call.map(move |replies| (id, replies.unwrap_or_else(timed_out))).boxed());
        self.in_flight.push(InFlight { id, batch, sent: Instant::now(), is_current: true, abort });
    }

    fn receive(&mut self, id: u64, replies: Replies) {
        let Some(index) = self.in_flight.iter().position(|call| call.id == id) else { return };
        let InFlight { mut batch, is_current, .. } = self.in_flight.remove(index);
        if is_current && replies.is_ok() {
            self.last_answer = Instant::now();
        } else if is_current {
            self.replace_connection(None);
        }
        self.dispatcher.state().breakers.allow_probes();
        if batch.jobs().next().is_none() {
            return;
        }
        let reply = replies.and_then(|mut replies| {
            let reply = Reply::parse(replies.pop().unwrap_or_default());
            self.import.check(&replies);
            reply
        });
        let error = reply.as_ref().map_or_else(Some, |reply| reply.write_error.as_ref());
        self.is_suspect |= is_current && error.is_some_and(|error| error.code() != Some("OOM"));

        let reply = reply.map_err(BackendFailure::from);
        let mut state = self.dispatcher.state();
        for job in batch.jobs() {
            state.amendments_in_flight -= usize::from(job.is_amendment());
            state.breakers.record(job, reply.as_ref().err());
        }
        drop(state);
        batch.finish(&reply);
    }

    fn start_dial(&mut self) {
        if self.dial.is_none() {
            self.dial = Some(self.connector.clone().dial().boxed());
            self.last_dial = Instant::now();
        }
    }

    fn connected(&mut self, result: RedisResult<Connection>) {
        self.dial = None;
        match &result {
            Ok(connection) => self.replace_connection(Some(connection.clone())),
            Err(_) if self.connection.is_some() => return,
            Err(error) => {
                let failure = BackendFailure::from(error.clone());
                self.dispatcher.state().fail_waiting(|job| (!job.is_late).then(|| failure.clone()));
            }
        }
        self.dispatcher.state().breakers.allow_probes();
        self.dispatcher.dialled.send_replace(Some(result));
    }

    /// The calls on the old connection may still be answered, but hold nothing up.
    fn replace_connection(&mut self, connection: Option<Connection>) {
        (self.connection, self.is_suspect) = (connection, false);
        self.in_flight.iter_mut().for_each(|call| call.is_current = false);
    }

    /// Returns whether there is work, or `None` once the driver is to end.
    fn tick(&mut self) -> Option<bool> {
        let now = Instant::now();
        // Deadlines are held against the tick before. If this thread was kept from running, what
        // Redis answered meanwhile has then been read.
        let (last_answer, before) = (self.last_answer, std::mem::replace(&mut self.last_tick, now));
        let timed_out = |job: &Job| {
            job.is_overdue(last_answer, before).then_some(BackendFailure::Timeout(job.timeout))
        };
        let mut state = self.dispatcher.state();
        state.fail_waiting(timed_out);
        let mut has_work = !state.queue.is_empty();
        for call in &mut self.in_flight {
            for job in call.batch.jobs() {
                has_work = true;
                if let Some(failure) = timed_out(job) {
                    state.breakers.record(job, Some(&failure));
                    job.report_late(failure);
                }
            }
            if !call.is_current && now > call.sent + LINGER {
                call.abort.abort();
            }
        }
        if state.is_closed && (!has_work || now > last_answer + LINGER) {
            return None;
        }
        drop(state);

        let oldest = self.current().next().map(|call| call.sent);
        let is_silent = oldest.is_some_and(|sent| now > sent.max(last_answer) + LONGEST_SILENCE);
        let needs_another = self.connection.is_none() || self.is_suspect || is_silent;
        if needs_another && now >= self.last_dial + HEARTBEAT {
            self.start_dial();
        } else if oldest.is_none() && now >= last_answer + HEARTBEAT / 2 {
            self.send(Batch::default(), ping());
        }
        Some(has_work || last_answer > before)
    }
}
