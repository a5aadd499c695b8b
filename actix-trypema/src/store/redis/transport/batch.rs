//! Jobs that go to Redis together: the script call that carries them, and their shares of its reply.
//!
//! `KEYS` are the jobs' keys. `ARGV[1]` is a list of steps, and the other arguments are those that the
//! parts share. A step is a job's parts. Each has four numbers of two bytes, and then its body: how many
//! equal jobs the step stands for, how many parts follow, and the indexes of its key and its argument.
//! The reply has an element for each step: its answer, or a pair of that and the error that kept it from being saved.

use foldhash::HashMap;
use indexmap::IndexSet;
use redis::{Arg, Cmd, Pipeline, RedisError, RedisResult, Script, Value};
use smallvec::SmallVec;

use super::{
    job::{Delivery, Job, Reply},
    queue::Queue,
};
use crate::{error::BackendFailure, key::KeyText, store::redis::connect::Connection};

/// Keeps a call under a millisecond of Redis's time.
const MAX_PARTS: usize = 128;
/// Fewer are not worth a call of their own.
const MIN_STEPS: usize = 16;
const MAX_JOBS: usize = 1024;

pub struct LuaScript {
    pub source: String,
    pub hash: String,
}

/// What a backend's jobs are run by.
pub struct Protocol {
    /// What every key starts with.
    pub root: String,
    pub script: &'static LuaScript,
    /// The script that a job's `prelude` calls, and what is told if such a call fails.
    pub prelude: &'static LuaScript,
    pub on_prelude_error: Box<dyn Fn(&RedisError) + Send + Sync>,
}

#[derive(Default)]
pub(super) struct Batch {
    /// Each is a job, or several equal ones.
    steps: Vec<SmallVec<[Job; 1]>>,
}

impl LuaScript {
    pub fn new(source: String) -> Self {
        Self { hash: Script::new(&source).get_hash().to_owned(), source }
    }

    /// Adds calls of this script by its hash. The first carries the source, so none can miss it.
    pub fn add_calls<'a>(&self, calls: impl IntoIterator<Item = &'a Cmd>, commands: &mut Pipeline) {
        for (index, call) in calls.into_iter().enumerate() {
            commands.add_command(if index == 0 { self.with_source(call) } else { call.clone() });
        }
    }

    fn is_called_by(&self, call: &Cmd) -> bool {
        arguments(call).nth(1) == Some(self.hash.as_bytes())
    }

    fn with_source(&self, call: &Cmd) -> Cmd {
        let mut eval = redis::cmd("EVAL");
        eval.arg(&self.source).arg(arguments(call).skip(2).collect::<Vec<_>>());
        eval
    }
}

fn arguments(call: &Cmd) -> impl Iterator<Item = &[u8]> {
    call.args_iter().filter_map(|it| if let Arg::Simple(bytes) = it { Some(bytes) } else { None })
}

impl Batch {
    /// With `shares` of 2, it leaves about half of many jobs for another batch.
    pub fn take(queue: &mut Queue, shares: usize) -> Self {
        let max_steps = queue.len().div_ceil(shares).max(MIN_STEPS);
        let (mut steps, mut parts): (Vec<SmallVec<[Job; 1]>>, _) = (Vec::new(), 0);
        // For each key, its latest step. A job may join no earlier one, or it would jump the queue.
        let mut latest: HashMap<KeyText, usize> = HashMap::default();
        for _ in 0..MAX_JOBS {
            let Some(job) = queue.pop() else { break };
            let joins = |step: &usize| {
                let first = &steps[*step][0];
                (first.may_merge && job.may_merge && first.parts == job.parts)
                    && job.parts[1..].iter().all(|part| latest.get(&part.key) == Some(step))
            };
            if let Some(step) = latest.get(&job.parts[0].key).copied().filter(joins) {
                steps[step].push(job);
                continue;
            }
            if !queue.is_empty() {
                latest.extend(job.parts.iter().map(|part| (part.key, steps.len())));
            }
            parts += job.parts.len();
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
            let (index, _) = keys.insert_full(step[0].parts[0].key);
            batches.resize_with(keys.len(), Self::default);
            batches[index].steps.push(step);
        }
        batches
    }

    /// Turns back the jobs that have several parts, as those may be on different shards.
    pub fn turn_back_stacks(&mut self) {
        let stacks = self.steps.extract_if(.., |step| step[0].parts.len() > 1).flatten();
        stacks.for_each(|job| job.finish(Delivery::SpansShards));
    }

    pub fn has_several_keys(&self) -> bool {
        let mut keys = self.steps.iter().flat_map(|step| &step[0].parts).map(|part| &part.key);
        keys.next().is_some_and(|first| keys.any(|key| key != first))
    }

    pub fn into_jobs(self) -> impl Iterator<Item = Job> {
        self.steps.into_iter().flatten()
    }

    pub fn jobs(&mut self) -> impl Iterator<Item = &mut Job> {
        self.steps.iter_mut().flatten()
    }

    pub fn add_prelude(&self, protocol: &Protocol, commands: &mut Pipeline) {
        protocol.prelude.add_calls(self.steps.iter().flat_map(|step| &step[0].prelude), commands);
    }

    /// Adds the script call, last.
    pub fn add_call(&self, protocol: &Protocol, commands: &mut Pipeline) {
        let call = self.call(protocol);
        // `ASKING` holds for one command, so that one must not fail for want of the script.
        if self.steps.iter().any(|step| step[0].is_asking) {
            commands.cmd("ASKING").add_command(protocol.script.with_source(&call));
        } else {
            commands.add_command(call);
        }
    }

    #[expect(clippy::cast_possible_truncation, reason = "a batch has at most `MAX_JOBS`")]
    fn call(&self, protocol: &Protocol) -> Cmd {
        let mut keys = IndexSet::<&KeyText, foldhash::fast::RandomState>::default();
        let mut shared = IndexSet::<&[u8], foldhash::fast::RandomState>::default();
        let mut steps = Vec::with_capacity(40 * self.steps.len());
        for jobs in &self.steps {
            for (part, parts_after) in jobs[0].parts.iter().zip((0..jobs[0].parts.len()).rev()) {
                let (key, argument) =
                    (keys.insert_full(&part.key).0, shared.insert_full(&part.argument).0);
                let numbers = [jobs.len(), parts_after, key + 1, argument + 2];
                steps.extend(numbers.map(|number| (number as u16).to_le_bytes()).as_flattened());
                steps.extend_from_slice(&part.body);
            }
        }
        let mut call = Cmd::with_capacity(keys.len() + shared.len() + 4, 128 * keys.len() + 256);
        call.arg("EVALSHA").arg(&protocol.script.hash).arg(keys.len());
        let mut text = protocol.root.clone();
        for key in keys {
            text.replace_range(protocol.root.len().., key.as_str());
            call.arg(&text);
        }
        call.arg(steps).arg(Vec::from_iter(shared));
        call
    }

    /// Gives each job its share of the reply.
    pub fn finish(self, replies: Result<Vec<Reply>, BackendFailure>) {
        let mut replies = replies.map(Vec::into_iter);
        for jobs in self.steps {
            let reply = match &mut replies {
                Ok(replies) => replies.next().ok_or_else(BackendFailure::malformed),
                Err(failure) => Err(failure.clone()),
            };
            let shares = std::iter::repeat_n(reply, jobs.len()).zip(1..);
            for (job, (reply, place)) in jobs.into_iter().zip(shares) {
                job.finish(
                    reply.map_or_else(Delivery::Failed, |it| {
                        Delivery::Answered(Reply { place, ..it })
                    }),
                );
            }
        }
    }
}

/// The script's reply, step by step.
pub(super) fn parse_replies(value: Value) -> RedisResult<Vec<Reply>> {
    let Value::Array(steps) = value else { return value.extract_error().map(|_| Vec::new()) };
    let reply = |step| match step {
        Value::BulkString(bytes) => Some(Reply { bytes, write_error: None, place: 1 }),
        Value::Array(pair)
            if let Ok([Value::BulkString(bytes), error]) = <[_; 2]>::try_from(pair.clone()) =>
        {
            Some(Reply { bytes, write_error: error.extract_error().err(), place: 1 })
        }
        _ => None,
    };
    Ok(steps.into_iter().map_while(reply).collect())
}

/// Sends the commands. A script that the server does not know never ran, so that call alone is sent
/// again, with its source.
pub(super) async fn send(
    mut connection: Connection,
    commands: Pipeline,
    script: &LuaScript,
) -> RedisResult<Vec<Value>> {
    let mut replies = connection.send(&commands).await?;
    let (mut again, mut places) = (Pipeline::new(), Vec::new());
    for (place, (command, reply)) in commands.cmd_iter().zip(&replies).enumerate() {
        if matches!(reply, Value::ServerError(error) if error.code() == "NOSCRIPT")
            && script.is_called_by(command)
        {
            again.add_command(script.with_source(command));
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
