//! Holds the Lua to the Rust. Both get the same bytes, time and operations, and must give the same
//! bytes and answers. The script runs on a real Redis, with the clock and the keys that it is handed.

use std::{
    process::{Child, Command, Stdio},
    time::Duration,
};

use fastrand::Rng;
use redis::{Arg, Connection};

use super::{Packer, SCRIPT};
use crate::{
    clock::{Clock, Nanos, SECOND, TestClock},
    key::{Namespace, StoredKey},
    limit::{Limit, MAX_COUNT, Rule, Strategy},
    record::{
        Action, Config, Grant, Moment, NEVER, OpenRecord, Operation, Outcome, Prior, Record,
        Records, Settle, Spend, Terms, Ticket, bytes, decide,
    },
    store::{
        redis::answers::Answers,
        remote::{Order, Reply},
    },
};

const CLIENTS: usize = 2;
/// 23:58 on 31 January 2027, so that most histories see a month turn.
const START: Nanos = 1_801_439_880 * SECOND;
/// No bucket here can lack more than 100 days of tokens, beyond which Lua's floats drop nanoseconds.
const LIMITS: [&str; 21] = [
    "5/2s",
    "12/minute",
    "4/s, 20/minute, 3 at once",
    "100000/minute",
    "unlimited/minute",
    "7/minute burst 10",
    "600/minute burst 20",
    "3/2s burst 6, 40/month",
    "1/s burst 12, 2 at once",
    "30/month",
    "30/month from 2026-12-01T00:01:00Z",
    "30/month from 2026-12-20T00:00:00Z",
    "4/month",
    "0/month",
    "0/month from 2026-12-01T00:01:00Z, 9/2s",
    "12/month, 8/year",
    "2/10s utc",
    "9/minute utc",
    "6/2s, 25/day utc",
    "2 at once",
    "999999999999999/minute",
];

const BLOCKS: [&[Nanos]; 3] = [&[SECOND / 2], &[4 * SECOND], &[SECOND / 100, SECOND, 3 * SECOND]];

/// Gives the script the time and the values that are appended to its arguments, and returns what it
/// would have stored beside its answer.
const STAND_IN: &str = "
local values, stored = {}, {}
for index = #KEYS, 1, -1 do
  local value = table.remove(ARGV)
  values[index], stored[index] = value ~= '' and value, { '', 'KEEPTTL' }
end
local micros, seconds = table.remove(ARGV), table.remove(ARGV)
local function call(command, key, value, option, lifetime)
  if command == 'TIME' then return { seconds, micros } end
  if command == 'MGET' then return values end
  for index, own in ipairs(KEYS) do
    if own == key then stored[index] = { value, lifetime or option and stored[index][2] or 'never' } end
  end
  return {}
end
local redis = { call = call, pcall = call }
return { (function() SCRIPT end)(), stored }";

struct Server(Child, tempfile::TempDir);

impl Server {
    fn start() -> (Self, Connection) {
        let folder = tempfile::tempdir().unwrap();
        let mut command = Command::new("redis-server");
        command.args(["--port", "0", "--unixsocket", "socket", "--save", ""]).current_dir(&folder);
        let child =
            command.stdout(Stdio::null()).spawn().expect("`tests/run` installs redis-server");
        let server = Self(child, folder);
        let url = format!("redis+unix://{}/socket", server.1.path().display());
        let connect = |_| {
            std::thread::sleep(Duration::from_millis(10));
            redis::Client::open(&*url).unwrap().get_connection().ok()
        };
        (server, (0..1000).find_map(connect).unwrap())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The records of a call, as Rust has them.
struct Decoded<'a> {
    records: Vec<(Record, Moment)>,
    /// For each operation, its record's index.
    clients: Vec<usize>,
    config: &'a Config,
}

impl Records for Decoded<'_> {
    fn with<T>(&mut self, index: usize, step: impl FnOnce(&mut OpenRecord<'_>) -> T) -> T {
        let (record, now) = &mut self.records[self.clients[index]];
        step(&mut OpenRecord { record, now: *now, config: self.config, archive: None })
    }
}

struct History<'a> {
    random: Rng,
    redis: &'a mut Connection,
    hash: &'a str,
    config: Config,
    unix: Nanos,
    /// The limits that this history's plans change between.
    limits: Vec<Vec<Rule>>,
    values: [Vec<u8>; CLIENTS],
    /// When each key expires, on the server's clock.
    expiries: [Nanos; CLIENTS],
    /// The spends that can still be settled, each with the instance that made it.
    open: Vec<(Order, Settle, u32)>,
    /// Whether it has few steps but those that the script's short path takes.
    is_plain: bool,
    log: Vec<String>,
}

fn key(client: usize) -> StoredKey {
    StoredKey::of(&format!("192.0.2.{client}").into())
}

fn client_of(order: &Order) -> usize {
    (0..CLIENTS).find(|&client| key(client) == order.key).unwrap()
}

fn decoded(value: &[u8], unix: Nanos) -> (Record, Moment) {
    let new = (Record::default(), Moment { steady: unix, unix });
    if value.is_empty() { new } else { bytes::decode(value, unix).unwrap() }
}

/// What both must agree on. Lua rounds its times up to microseconds.
fn comparable(outcome: &Outcome) -> String {
    let round =
        |time: Duration| Duration::from_micros(time.as_nanos().div_ceil(1000).try_into().unwrap());
    let mut quotas = outcome.quotas().to_vec();
    for quota in &mut quotas {
        quota.frees_in = quota.frees_in.next_multiple_of(1000);
    }
    let refusal =
        outcome.refusal().map(|it| crate::record::Refusal { wait: it.wait.map(round), ..*it });
    let billing = outcome.details.as_ref().map(|it| (it.credit, it.grant, &it.stored));
    format!("{:?} {quotas:?} {refusal:?} {:?} {billing:?}", outcome.verdict, outcome.factor())
}

impl History<'_> {
    fn order(&mut self, action: Action) -> Order {
        let random = &mut self.random;
        let rules = random.choice(&self.limits).unwrap();
        let may_shed = rules.iter().all(|it| !it.kind.is_calendar() && !it.kind.is_bucket());
        let is_suppressed = may_shed && self.config.factor_lifetime < SECOND && random.u8(..4) > 0;
        let terms = Terms {
            namespace: Namespace::new("test").unwrap(),
            strategy: if is_suppressed { Strategy::Suppressed } else { Strategy::Absolute },
            block_for: if random.u8(..5) == 0 { random.choice(BLOCKS).unwrap() } else { &[] },
            timeout: Duration::ZERO,
            is_shadow: random.u8(..10) == 0,
            is_metered: false,
        };
        let (key, rules) = (key(random.usize(..CLIENTS)), rules[..].into());
        Order {
            terms,
            key,
            rules,
            priors: Vec::new(),
            action,
            drawn: Vec::new(),
            lease: 0,
            position: 0,
        }
    }

    fn spend(&mut self) -> Order {
        let mut order = self.order(Action::Read);
        let random = &mut self.random;
        let is_huge = order.rules[0].limit == Some(MAX_COUNT) && random.bool();
        let cost = if is_huge {
            random.u64(..=MAX_COUNT)
        } else {
            random.choice([0, 1, 1, 1, 2, 3, 7]).unwrap()
        };
        let is_held =
            order.terms.strategy == Strategy::Absolute && (cost == 0 || random.u8(..3) == 0);
        order.action =
            Action::Spend(Spend { cost, is_held, draw: random.f32(), ..Spend::default() });
        if random.u8(..8) == 0 {
            let prior = |rule: &Rule| {
                let (counted, used) =
                    (random.u64(..2), u64::from(!rule.kind.is_window() && random.bool()));
                Prior { counted, covered: counted + random.u64(..2), used }
            };
            order.priors = order.rules.iter().map(prior).collect();
        }
        order
    }

    fn step(&mut self) {
        self.config.instance = Some(self.random.u32(1..3));
        if self.is_plain && self.random.u8(..60) > 0 {
            let spend = Spend { cost: self.random.u64(1..3), ..Spend::default() };
            let (order, times) = (self.order(Action::Spend(spend)), self.random.usize(1..3));
            let times = if order.terms.strategy == Strategy::Absolute { times } else { 1 };
            self.apply(&[order], times);
            return;
        }
        let action = match self.random.u8(..47) {
            0..20 => return self.spend_together(),
            20..32 if !self.open.is_empty() => return self.amend(),
            32 => Action::Reset,
            33 => Action::Block(self.random.u64(1..3000) * 1_000_000),
            34 => {
                let seconds = self.random.choice([1, 2, 60, 2_592_000]).unwrap();
                Action::Override { seconds, limit: self.random.u64(..12) }
            }
            35 | 36 => Action::ClearOverrides,
            37 => Action::CountSlots {
                freed: self.random.u64(..2),
                least: self.random.u64(..2),
                most: 2,
            },
            38 => Action::AddShedLoad { rule: 0, cost: 3 },
            40 | 41 => Action::Unblock,
            42 => Action::Inspect,
            43.. => {
                let soon = self.unix + self.random.u64(..40) * SECOND / 2;
                Action::Grant(Grant {
                    id: [1 << 41, self.random.u64(1..12)],
                    amount: self.random.u64(1..9),
                    expires: self.random.choice([NEVER, soon, soon, START + 130 * SECOND]).unwrap(),
                })
            }
            _ => Action::Read,
        };
        let order = self.order(action);
        match action {
            Action::CountSlots { .. } => {
                self.apply(&[Order::on_slots(order.terms, order.key, action)], 1)
            }
            Action::AddShedLoad { .. } if order.terms.strategy == Strategy::Absolute => return,
            Action::AddShedLoad { .. } if !order.rules[0].kind.is_window() => return,
            _ => self.apply(&[order], 1),
        };
    }

    fn spend_together(&mut self) {
        let count = self.random.choice([1, 1, 1, 2, 3]).unwrap();
        let mut orders: Vec<_> = (0..count).map(|_| self.spend()).collect();
        orders.sort_by_key(|order| order.terms.strategy == Strategy::Suppressed);
        let is_plain = |it: &Order| it.terms.strategy == Strategy::Absolute && it.priors.is_empty();
        let is_alone = count == 1 && is_plain(&orders[0]);
        let times =
            if is_alone && !orders[0].is_held() && self.random.u8(..4) == 0 { 4 } else { 1 };
        let has_only_windows =
            orders[0].rules.iter().all(|it| it.kind.is_window() && !it.kind.is_bucket());
        if is_alone && times == 1 && has_only_windows && !orders[0].is_held() && self.random.bool()
        {
            orders[0].lease = 50;
        }
        for (order, reply) in orders.iter().zip(self.apply(&orders, times)) {
            if let Some(ticket) = reply.outcome.ticket {
                let held_at = order.is_held().then_some(reply.time);
                let settle = Settle { ticket, charged: order.cost(), held_at, cost: 0 };
                let spend = Order { drawn: reply.outcome.drawn().to_vec(), ..order.clone() };
                self.open.push((spend, settle, self.config.instance.unwrap()));
            }
        }
    }

    fn amend(&mut self) {
        let (mut spend, mut settle, instance) =
            self.open.swap_remove(self.random.usize(..self.open.len()));
        self.config.instance = Some(instance);
        if settle.held_at.is_some() && self.random.u8(..3) == 0 {
            settle.held_at =
                Some(self.apply(&[spend.followed_by(Action::Renew(settle))], 1)[0].time);
            self.open.push((spend, settle, instance));
            return;
        }
        if settle.held_at.is_some() {
            settle.cost = self.random.choice([0, settle.charged, 1, 25]).unwrap();
        } else if self.random.u8(..8) == 0 {
            settle = Settle { ticket: Ticket::Uncharged, charged: 0, held_at: None, cost: 2 };
            spend.drawn.clear();
        }
        self.apply(&[spend.followed_by(Action::Settle(settle))], 1);
    }

    fn pass_time(&mut self) {
        let micros = match self.random.u8(..24) {
            0..8 => 0,
            8..14 => self.random.i64(0..30_000),
            14..20 => self.random.i64(0..1_500_000),
            20 => self.random.i64(0..40_000_000),
            21 if self.random.u8(..40) == 0 => 86_400_000_000 * self.random.i64(1..40),
            21 => 1_000_000 * self.random.i64(1..3),
            _ if self.is_plain && self.random.u8(..20) > 0 => 0,
            _ => -self.random.i64(0..2_500_000),
        };
        self.unix = self.unix.strict_add_signed(1000 * micros);
        for (value, expires) in self.values.iter_mut().zip(self.expiries) {
            if expires < self.unix {
                // A key must not expire while it has anything to say, but for a bucket's last holds.
                let (mut record, now) = decoded(value, self.unix);
                record.retain(|it| it.newest.expires > now.of(it.kind));
                assert!(record.is_empty(), "{:#?}", self.log);
                value.clear();
            }
        }
    }

    /// Returns the replies of the first of that many equal jobs.
    fn apply(&mut self, orders: &[Order], times: usize) -> Vec<Reply> {
        let describe = |it: &Order| {
            (client_of(it), it.action, it.rules.clone(), it.priors.clone(), it.terms.strategy)
        };
        let step: Vec<_> = orders.iter().map(describe).collect();
        self.log.push(format!("{} {times}x {step:?}", self.unix));
        let mut clients: Vec<_> = Vec::new();
        for client in orders.iter().map(client_of) {
            if !clients.contains(&client) {
                clients.push(client);
            }
        }
        let (answer, stored) = self.run_script(orders, times, &clients);
        let replies =
            |place| Answers { bytes: &answer, write_error: None, place }.read(orders).unwrap();

        let records = self.values.iter().map(|value| decoded(value, self.unix)).collect();
        let mut rust = Decoded {
            records,
            clients: orders.iter().map(client_of).collect(),
            config: &self.config,
        };
        for place in (1..).take(times) {
            for (outcome, reply) in
                decide_in_rust(&mut rust, orders, &replies(place)).iter().zip(replies(place))
            {
                // Requests behind this one in its step may have started a block or a time bucket.
                if times == 1 && reply.lease.is_none() {
                    assert_eq!(comparable(outcome), comparable(&reply.outcome), "{:#?}", self.log);
                    assert!(reply.outcome.ticket.is_none_or(|it| Some(it) == outcome.ticket));
                }
                assert_eq!(outcome.verdict, reply.outcome.verdict, "{:#?}", self.log);
                assert_eq!(outcome.drawn(), reply.outcome.drawn(), "{:#?}", self.log);
            }
        }
        for (client, (value, lifetime)) in clients.into_iter().zip(stored) {
            let (record, now) = &mut rust.records[client];
            let expected = bytes::encode(record, *now);
            if value.is_empty() {
                let (mut unchanged, now) = decoded(&self.values[client], self.unix);
                assert_eq!(expected, bytes::encode(&mut unchanged, now), "{:#?}", self.log);
                continue;
            }
            assert_eq!(expected, value, "{:#?}", self.log);
            self.values[client] = value;
            self.expiries[client] = match &*lifetime {
                "KEEPTTL" => self.expiries[client],
                "never" => Nanos::MAX,
                milliseconds => self.unix + milliseconds.parse::<u64>().unwrap() * 1_000_000,
            };
        }
        replies(1).into_vec()
    }

    /// Its answer, and for each client the value that it stored with that value's lifetime.
    fn run_script(
        &mut self,
        orders: &[Order],
        times: usize,
        clients: &[usize],
    ) -> (Vec<u8>, Vec<(Vec<u8>, String)>) {
        let clock = TestClock::at("1970-01-01T00:00:00Z");
        clock.advance(Duration::from_nanos(self.unix));
        let packer = Packer { root: String::new(), config: self.config, clock: Clock::Test(clock) };
        let mut call = redis::cmd("EVALSHA");
        call.arg(self.hash);
        for argument in packer.call([(orders, times)].into_iter()).args_iter().skip(2) {
            let Arg::Simple(bytes) = argument else { unreachable!() };
            call.arg(bytes);
        }
        call.arg(self.unix / SECOND).arg(self.unix % SECOND / 1000);
        for &client in clients {
            call.arg(&self.values[client][..]);
        }
        let result = call.query::<((Vec<u8>,), _)>(self.redis);
        let ((answer,), stored) = result.unwrap_or_else(|error| panic!("{error} {:#?}", self.log));
        (answer, stored)
    }
}

/// A lease is spent like a higher cost.
fn decide_in_rust(records: &mut Decoded<'_>, orders: &[Order], replies: &[Reply]) -> Vec<Outcome> {
    let mut outcomes = vec![Outcome::default(); orders.len()];
    let mut operations = Vec::new();
    for ((order, reply), outcome) in orders.iter().zip(replies).zip(&mut outcomes) {
        let (Order { terms, key, rules, priors, drawn, .. }, mut action) = (order, order.action);
        if let (Action::Spend(spend), Some(lease)) = (&mut action, reply.lease) {
            spend.cost += lease.amount;
        }
        operations.push(Operation {
            terms,
            key,
            rules,
            priors,
            action,
            drawn,
            wants_details: true,
            position: 0,
            outcome,
        });
    }
    decide(records, &mut operations);
    outcomes
}

#[test]
fn the_lua_and_the_rust_give_the_same_bytes_and_answers() {
    let (_server, mut redis) = Server::start();
    let source = STAND_IN.replace("SCRIPT", &SCRIPT.source);
    let hash: String = redis::cmd("SCRIPT").arg("LOAD").arg(source).query(&mut redis).unwrap();
    let histories = std::env::var("HISTORIES").map_or(400, |count| count.parse().unwrap());
    for seed in 0..histories {
        let mut random = Rng::with_seed(seed);
        let limit = |_| random.choice(LIMITS).unwrap().parse::<Limit>().unwrap().rules().to_vec();
        let limits = (0..=seed % 3).map(limit).collect();
        let config = Config {
            window: 60,
            bucket_size: random.choice([None, None, Some(5000), Some(1)]).unwrap(),
            hard_limit_factor: random.choice([1.0, 1.5, 3.0]).unwrap(),
            // Only histories with a short one shed.
            factor_lifetime: if random.u8(..3) == 0 { SECOND / 10 } else { SECOND },
            instance: None,
        };
        let mut history = History {
            random,
            redis: &mut redis,
            hash: &hash,
            config,
            unix: START + (seed % 2) * 100 * SECOND,
            limits,
            values: Default::default(),
            expiries: [0; CLIENTS],
            open: Vec::new(),
            is_plain: seed % 6 == 0,
            log: vec![format!("seed {seed}, {config:?}")],
        };
        for _ in 0..150 {
            history.step();
            history.pass_time();
        }
    }
}
