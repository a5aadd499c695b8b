//! Calendar windows, on an app and a Redis whose clocks libfaketime sets.

use std::{process::Command, time::UNIX_EPOCH};

use actix_trypema_suite::{HttpReply, RedisServer, Server};

const DAY: u64 = 86_400;

/// The time of day of the processes that are given its `env`.
pub struct Clock {
    folder: tempfile::TempDir,
    file: String,
    preload: String,
}

impl Clock {
    pub fn at(time: u64) -> Self {
        let library =
            Command::new("faketime").args(["-m", "-f", "+0", "printenv", "LD_PRELOAD"]).output();
        let library =
            library.expect("these tests need `faketime` on PATH; `tests/run` installs it");
        // With libc's allocator first, jemalloc does not ask libfaketime the time before it is ready.
        let preload = format!("{} libc.so.6", String::from_utf8(library.stdout).unwrap().trim());
        let folder = tempfile::tempdir().unwrap();
        let clock =
            Self { file: folder.path().join("offset").display().to_string(), folder, preload };
        clock.set(time);
        clock
    }

    pub fn set(&self, time: u64) {
        let (offset, next) = (
            time as f64 - UNIX_EPOCH.elapsed().unwrap().as_secs_f64(),
            self.folder.path().join("next"),
        );
        std::fs::write(&next, format!("{offset:+.3}")).unwrap();
        std::fs::rename(next, &self.file).unwrap();
    }

    pub fn env(&self) -> Vec<(&str, &str)> {
        let flags = [("FAKETIME_NO_CACHE", "1"), ("FAKETIME_DONT_FAKE_MONOTONIC", "1")];
        [("LD_PRELOAD", &*self.preload), ("FAKETIME_TIMESTAMP_FILE", &self.file)]
            .into_iter()
            .chain(flags)
            .collect()
    }
}

pub fn start(app_clock: &Clock, redis_clock: &Clock) -> (Server, RedisServer) {
    let redis = RedisServer::with(&[], &redis_clock.env());
    let url = redis.url();
    let env = [app_clock.env(), vec![("REDIS_URL", &url)]].concat();
    (Server::start(env!("CARGO_BIN_EXE_node"), &env), redis)
}

fn number(reply: &HttpReply, name: &str) -> u64 {
    reply.headers()[name].to_str().unwrap().parse().unwrap()
}

/// Spends a limit of 2, and checks that the client is told to come back at `turn`.
fn exhaust(node: &Server, path: &str, client: &str, now: u64, turn: u64) {
    for status in [200, 200, 429] {
        let reply = node.get(path, &[("client", client)]);
        assert_eq!(
            (reply.status().as_u16(), number(&reply, "x-ratelimit-reset")),
            (status, turn),
            "{path} at {now}"
        );
        if status == 429 {
            assert!(
                ((turn - now).saturating_sub(9)..=turn - now + 1)
                    .contains(&number(&reply, "retry-after"))
            );
        }
    }
}

#[test]
fn a_month_and_a_day_start_anew_at_midnight_utc() {
    // 2027-12-31, 2028-01-31, 2028-02-28 and the leap day, and 2029-02-28; each with the days from
    // its end to the end of the month that it and the next day are in.
    let days = [(21_183, 0, 31), (21_214, 0, 29), (21_242, 1, 1), (21_243, 0, 31), (21_608, 0, 31)];
    let clock = Clock::at(days[0].0 * DAY);
    let (node, _redis) = start(&clock, &clock);
    for (day, left_before, left_after) in days {
        let (midnight, client) = ((day + 1) * DAY, day.to_string());
        let each = |check: &dyn Fn(String, String)| {
            for backend in ["local", "redis", "hybrid"] {
                check(format!("/daily/{backend}"), format!("/monthly/{backend}"));
            }
        };
        clock.set(midnight - 60);
        each(&|daily, monthly| {
            exhaust(&node, &daily, &client, midnight - 60, midnight);
            exhaust(&node, &monthly, &client, midnight - 60, midnight + left_before * DAY);
        });
        // The clocks run over the turn by themselves.
        clock.set(midnight - 1);
        each(&|daily, _| assert_eq!(node.get(&daily, &[("client", &client)]).status(), 429));
        std::thread::sleep(std::time::Duration::from_millis(1100));
        each(&|daily, monthly| {
            exhaust(&node, &daily, &client, midnight, midnight + DAY);
            if left_before == 0 {
                exhaust(&node, &monthly, &client, midnight, midnight + left_after * DAY);
            } else {
                assert_eq!(node.get(&monthly, &[("client", &client)]).status(), 429);
            }
        });
    }
}

#[test]
fn rediss_clock_says_which_month_it_is() {
    // 2028-03-01, after a February of 29 days.
    let turn = 21_244 * DAY;
    for (app, redis, wait) in [(turn + 30, turn - 60, 60), (turn - 30, turn + 60, 31 * DAY - 60)] {
        let (app_clock, redis_clock) = (Clock::at(app), Clock::at(redis));
        let (node, _redis) = start(&app_clock, &redis_clock);
        let replies = [(); 3].map(|()| node.get("/monthly/redis", &[("client", "a")]));
        assert!(
            (wait - 20..=wait + 1).contains(&number(&replies[2], "retry-after")),
            "{:?}",
            replies[2]
        );
    }
}
