//! Jobs that go to Redis together: the script call that carries them, and their shares of its reply.

use foldhash::HashMap;
use redis::{Cmd, Pipeline, RedisError, RedisResult, Value};
use smallvec::SmallVec;

use super::{
    connection::Connection,
    job::{Job, Outcome},
    queue::Queue,
    script::{Answers, HASH, Operation, SOURCE, ScriptAnswer, ScriptPolicy},
};
use crate::{error::BackendFailure, key::StoredKey, limit::Strategy};

/// Keeps a call under a millisecond of Redis's time.
const MAX_STEPS: usize = 128;
/// Fewer are not worth a call of their own.
const MIN_STEPS: usize = 16;
const MAX_JOBS: usize = 1024;

#[derive(Default)]
pub(super) struct Batch {
    steps: Vec<Step>,
    /// For each client, the index of its latest step.
    clients: Vec<usize>,
}

/// One operation of the script: a job, or several equal decisions about one client.
struct Step {
    jobs: SmallVec<[Job; 1]>,
    client: usize,
}

impl Batch {
    /// With `shares` of 2, it leaves about half of many clients for another batch.
    pub fn take(queue: &mut Queue, shares: usize) -> Self {
        let max_steps = queue.len().div_ceil(shares).clamp(MIN_STEPS, MAX_STEPS);
        let mut batch = Self::default();
        let mut seen: HashMap<(usize, StoredKey), usize> = HashMap::default();
        for _ in 0..MAX_JOBS {
            let Some(job) = queue.pop() else { break };
            let next = batch.clients.len();
            let is_alone = next == 0 && queue.is_empty();
            let client = if is_alone { 0 } else { *seen.entry(job.client()).or_insert(next) };
            match batch.clients.get(client).map(|&step| &mut batch.steps[step]) {
                Some(latest) if can_merge(&latest.jobs[0], &job) => latest.jobs.push(job),
                _ => {
                    batch.clients.resize(next.max(client + 1), 0);
                    batch.clients[client] = batch.steps.len();
                    batch.steps.push(Step { jobs: SmallVec::from_buf([job]), client });
                }
            }
            if batch.steps.len() == max_steps {
                break;
            }
        }
        batch
    }

    /// One batch for each client, for servers that keep clients apart.
    pub fn split(self) -> Vec<Self> {
        let mut parts: Vec<_> =
            self.clients.iter().map(|_| Self { steps: Vec::new(), clients: vec![0] }).collect();
        for Step { jobs, client } in self.steps {
            parts[client].steps.push(Step { jobs, client: 0 });
        }
        parts
    }

    pub fn has_several_clients(&self) -> bool {
        self.clients.len() > 1
    }

    pub fn into_jobs(self) -> impl Iterator<Item = Job> {
        self.steps.into_iter().flat_map(|step| step.jobs)
    }

    pub fn jobs(&mut self) -> impl Iterator<Item = &mut Job> {
        self.steps.iter_mut().flat_map(|step| &mut step.jobs)
    }

    /// One job for each operation.
    pub fn operations(&self) -> impl Iterator<Item = &Job> {
        self.steps.iter().map(|step| &step.jobs[0])
    }

    /// Adds the script call, last. `root` is what every key starts with.
    pub fn add_call(&self, root: &str, commands: &mut Pipeline) {
        // `ASKING` holds for one command, so that one must not fail for want of the script.
        let is_asking = self.operations().any(|job| job.is_asking);
        if is_asking {
            commands.cmd("ASKING");
        }
        commands.add_command(
            self.call(root, if is_asking { ["EVAL", &SOURCE] } else { ["EVALSHA", &HASH] }),
        );
    }

    #[expect(clippy::cast_possible_truncation, reason = "a batch has at most `MAX_JOBS`")]
    fn call(&self, root: &str, script: [&str; 2]) -> Cmd {
        let mut call = Cmd::with_capacity(self.clients.len() + 5, 128 * self.steps.len() + 128);
        call.arg(&script).arg(self.clients.len());
        let mut key = String::from(root);
        for job in self.clients.iter().map(|&step| &self.steps[step].jobs[0]) {
            key.replace_range(root.len().., job.policy.stem.with(&job.key).as_str());
            call.arg(&key);
        }

        let mut policies: Vec<(&ScriptPolicy, &[Option<u64>])> = Vec::new();
        let mut operations = Vec::with_capacity(32 * self.steps.len());
        for Step { jobs, client } in &self.steps {
            let (policy, limits) = (&*jobs[0].policy, &jobs[0].limits[..]);
            let known = policies.iter().position(|it| std::ptr::eq(it.0, policy) && it.1 == limits);
            let index = known.unwrap_or_else(|| {
                policies.push((policy, limits));
                policies.len() - 1
            });
            let places = [client + 1, index + 2, jobs.len()].map(|place| place as u16);
            jobs[0].operation.pack(policy, places, &mut operations);
        }
        call.arg(operations);
        for (policy, limits) in policies {
            call.arg(policy.pack(limits));
        }
        call
    }

    /// Gives each job its outcome.
    pub fn finish(self, reply: &Result<ScriptReply, BackendFailure>) {
        let mut answers = Answers(reply.as_ref().map_or(&[], |reply| &reply.answers));
        for Step { jobs, .. } in self.steps {
            if let Some(answer) = answers.next(jobs[0].policy.plan.quotas(&jobs[0].limits)) {
                share_out(&answer, jobs);
                continue;
            }
            let failure = match reply {
                Ok(ScriptReply { write_error: Some(error), .. }) => error.clone().into(),
                Ok(_) => BackendFailure::other("the script's reply is malformed"),
                Err(failure) => failure.clone(),
            };
            jobs.into_iter().for_each(|job| job.finish(Outcome::Failed(failure.clone())));
        }
    }
}

/// The suppressed strategy draws a lot for each request.
fn can_merge(first: &Job, second: &Job) -> bool {
    matches!(first.operation, Operation::Spend { lease: 0, .. })
        && first.operation == second.operation
        && std::ptr::eq(&raw const *first.policy, &raw const *second.policy)
        && first.limits == second.limits
        && first.policy.plan.strategy == Strategy::Absolute
}

/// Tells each of the merged jobs what it would have been told alone.
fn share_out(answer: &ScriptAnswer, jobs: SmallVec<[Job; 1]>) {
    for (place, job) in (1..).zip(jobs) {
        let mut own = answer.clone();
        if let (Operation::Spend { cost, .. }, Some(later)) =
            (job.operation, answer.admitted.checked_sub(place))
        {
            own.refusal = None;
            own.quotas.iter_mut().for_each(|it| it.used = it.used.saturating_sub(later * cost));
        }
        job.finish(Outcome::Answered(own));
    }
}

/// What the script returned.
#[derive(Default)]
pub(super) struct ScriptReply {
    answers: Vec<u8>,
    /// Why some operations could not be saved.
    pub write_error: Option<RedisError>,
}

impl ScriptReply {
    pub fn parse(value: Value) -> RedisResult<Self> {
        let Value::Array(parts) = value else {
            return value.extract_error().map(|_| Self::default());
        };
        let mut reply = Self::default();
        for part in parts {
            match part {
                Value::BulkString(answers) => reply.answers = answers,
                part => reply.write_error = part.extract_error().err(),
            }
        }
        Ok(reply)
    }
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
        let mut arguments = command.args_iter().skip(1).filter_map(|argument| match argument {
            redis::Arg::Simple(bytes) => Some(bytes),
            _ => None,
        });
        if matches!(reply, Value::ServerError(error) if error.code() == "NOSCRIPT")
            && arguments.next() == Some(HASH.as_bytes())
        {
            again.cmd("EVAL").arg(&*SOURCE).arg(arguments.collect::<Vec<_>>());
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
