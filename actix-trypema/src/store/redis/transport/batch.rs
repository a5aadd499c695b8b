//! Jobs that go to Redis together: the script call that carries them, and their shares of its reply.

use foldhash::HashMap;
use indexmap::IndexSet;
use redis::{Cmd, Pipeline, RedisError, RedisResult, Value};
use smallvec::SmallVec;

use crate::{
    error::{BackendFailure, redis_code},
    limit::Strategy,
    store::{
        redis::{
            answers::Answers,
            connect::Connection,
            lua::LuaScript,
            script::{Packer, SCRIPT},
        },
        remote::{Delivery, Job, Order, Pause, Queue},
    },
};

/// Keeps a call under a millisecond of Redis's time.
const MAX_PARTS: usize = 128;
/// Fewer are not worth a call of their own.
const MIN_STEPS: usize = 16;
const MAX_JOBS: usize = 1024;

/// Calls of another script that must run before a job's.
pub trait Prelude: Send + Sync {
    fn script(&self) -> &LuaScript;

    fn calls_before(&self, orders: &[Order]) -> Vec<Cmd>;

    fn note_error(&self, error: &RedisError);
}

#[derive(Default)]
pub(super) struct Batch {
    /// Each is a job, or several equal ones.
    steps: Vec<SmallVec<[Job; 1]>>,
}

/// The script's answer to a step, and why the step could not be saved.
pub(super) type StepReply = (Vec<u8>, Option<RedisError>);

impl Batch {
    /// With `shares` of 2, it leaves about half of many jobs for another batch.
    pub fn take(queue: &mut Queue, pause: Pause, shares: usize) -> Self {
        let max_steps = queue.len().div_ceil(shares).max(MIN_STEPS);
        let (mut steps, mut parts): (Vec<SmallVec<[Job; 1]>>, _) = (Vec::new(), 0);
        // For each key, its latest step. A job may join no earlier one, or it would jump the queue.
        let mut latest = HashMap::default();
        for _ in 0..MAX_JOBS {
            let Some(job) = queue.pop(pause) else { break };
            let joins = |step: &usize| {
                may_merge(&steps[*step][0], &job)
                    && job.orders[1..].iter().all(|it| latest.get(&it.client()) == Some(step))
            };
            if let Some(step) = latest.get(&job.orders[0].client()).copied().filter(joins) {
                steps[step].push(job);
                continue;
            }
            if !queue.is_empty() {
                latest.extend(job.orders.iter().map(|order| (order.client(), steps.len())));
            }
            parts += job.orders.len();
            steps.push(SmallVec::from_buf([job]));
            if steps.len() == max_steps || parts >= MAX_PARTS {
                break;
            }
        }
        Self { steps }
    }

    /// One batch for each first key, for servers that keep keys apart.
    pub fn split(self) -> Vec<Self> {
        let (mut batches, mut keys) = (Vec::<Self>::new(), IndexSet::new());
        for step in self.steps {
            let (index, _) = keys.insert_full(step[0].orders[0].client());
            batches.resize_with(keys.len(), Self::default);
            batches[index].steps.push(step);
        }
        batches
    }

    /// Turns back the jobs that have several orders, as those may be on different shards.
    pub fn turn_back_stacks(&mut self) {
        let stacks = self.steps.extract_if(.., |step| step[0].orders.len() > 1).flatten();
        stacks.for_each(|job| job.finish(Delivery::SpansShards));
    }

    pub fn has_several_keys(&self) -> bool {
        let mut keys = self.steps.iter().flat_map(|step| &*step[0].orders).map(Order::client);
        keys.next().is_some_and(|first| keys.any(|key| key != first))
    }

    pub fn into_jobs(self) -> impl Iterator<Item = Job> {
        self.steps.into_iter().flatten()
    }

    pub fn jobs(&mut self) -> impl Iterator<Item = &mut Job> {
        self.steps.iter_mut().flatten()
    }

    pub fn add_prelude(&self, prelude: &dyn Prelude, commands: &mut Pipeline) {
        let calls: Vec<_> =
            self.steps.iter().flat_map(|it| prelude.calls_before(&it[0].orders)).collect();
        prelude.script().add_calls(&calls, commands);
    }

    /// Adds the script call, last.
    pub fn add_call(&self, packer: &Packer, commands: &mut Pipeline) {
        let call = packer.call(self.steps.iter().map(|jobs| (&*jobs[0].orders, jobs.len())));
        // `ASKING` holds for one command, so that one must not fail for want of the script.
        if self.steps.iter().any(|step| step[0].is_moving) {
            commands.cmd("ASKING").add_command(SCRIPT.with_source(&call));
        } else {
            commands.add_command(call);
        }
    }

    /// Each job, with its share of the reply.
    pub fn deliveries(self, replies: RedisResult<Vec<StepReply>>) -> Vec<(Job, Delivery)> {
        let mut replies = match replies {
            Ok(replies) => replies.into_iter(),
            Err(error) => {
                let fate = if ran_nothing(&error) { Delivery::Failed } else { Delivery::Unknown };
                let failure = BackendFailure::from(error);
                return self.into_jobs().map(|job| (job, fate(failure.clone()))).collect();
            }
        };
        let mut deliveries = Vec::with_capacity(self.steps.len());
        for jobs in self.steps {
            let (bytes, write_error) = replies.next().unwrap_or_default();
            let write_error = write_error.map(BackendFailure::from);
            for (job, place) in jobs.into_iter().zip(1..) {
                let answers = Answers { bytes: &bytes, write_error: write_error.as_ref(), place };
                let malformed = || Delivery::Unknown(BackendFailure::malformed());
                let delivery = answers.read(&job.orders).map_or_else(malformed, Delivery::Answered);
                deliveries.push((job, delivery));
            }
        }
        deliveries
    }
}

/// Whether Redis gives this error before a script has written anything.
fn ran_nothing(error: &RedisError) -> bool {
    const CODES: &str = "LOADING READONLY BUSY MASTERDOWN CLUSTERDOWN TRYAGAIN CROSSSLOT OOM MISCONF \
                         NOREPLICAS NOSCRIPT NOAUTH NOPERM";
    CODES.split(' ').any(|code| redis_code(error) == Some(code))
}

/// Whether two jobs can be sent as one step, with their number.
fn may_merge(first: &Job, second: &Job) -> bool {
    let is_plain = |order: &Order| {
        order.action.spend().is_some()
            && order.lease == 0
            && order.terms.strategy == Strategy::Absolute
            && order.priors.iter().all(|prior| prior.counted == 0 && prior.covered == 0)
    };
    let are_equal = |(a, b): (&Order, &Order)| {
        is_plain(a) && is_plain(b) && (a.key, a.action) == (b.key, b.action) && a.has_policy_of(b)
    };
    first.orders.len() == second.orders.len()
        && first.orders.iter().zip(&*second.orders).all(are_equal)
}

/// The script's reply, step by step.
pub(super) fn parse_replies(value: Value) -> RedisResult<Vec<StepReply>> {
    let Value::Array(steps) = value else { return value.extract_error().map(|_| Vec::new()) };
    let reply = |step| match step {
        Value::BulkString(bytes) => Some((bytes, None)),
        Value::Array(pair) => match <[_; 2]>::try_from(pair) {
            Ok([Value::BulkString(bytes), error]) => Some((bytes, error.extract_error().err())),
            _ => None,
        },
        _ => None,
    };
    Ok(steps.into_iter().map_while(reply).collect())
}

/// Sends the commands. A script that the server does not know never ran, so that call alone is sent
/// again, with its source.
pub(super) async fn send(
    mut connection: Connection,
    commands: Pipeline,
) -> RedisResult<Vec<Value>> {
    let mut replies = connection.send(&commands).await?;
    let (mut again, mut places) = (Pipeline::new(), Vec::new());
    for (place, (command, reply)) in commands.cmd_iter().zip(&replies).enumerate() {
        if matches!(reply, Value::ServerError(error) if error.code() == "NOSCRIPT")
            && SCRIPT.is_called_by(command)
        {
            again.add_command(SCRIPT.with_source(command));
            places.push(place);
        }
    }
    if !again.is_empty() {
        for (place, reply) in places.into_iter().zip(connection.send(&again).await?) {
            replies[place] = reply;
        }
    }
    Ok(replies)
}
