//! Two processes bill reserved costs behind a queue, through a busy script, a restart with data, and both
//! kinds of failover. It runs one cycle of those, or as many as fit in `SOAK_SECONDS`.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread::{scope, sleep},
    time::{Duration, Instant},
};

use actix_trypema::{Limit, Redis, Registry};
use actix_trypema_suite::{RedisServer, Server, used, within};
use actix_web::rt::{System, SystemRunner};

use crate::sentinel::hosts;

/// In milliseconds. No restart or busy script takes as long.
const PATIENCE: u64 = 20_000;

struct Fleet {
    /// The primary comes first.
    servers: [RedisServer; 2],
    sentinels: Vec<RedisServer>,
    system: SystemRunner,
}

impl Fleet {
    fn busy_script(&mut self) {
        self.servers[0].keep_busy();
        sleep(Duration::from_millis(400));
        self.servers[0].run::<()>("SCRIPT KILL");
    }

    fn restart(&mut self) {
        self.servers[0].restart_with_data(Duration::from_millis(400));
    }

    fn planned_failover(&mut self) {
        let starts = async || self.sentinels[0].try_run::<()>("SENTINEL FAILOVER service").is_ok();
        self.system.block_on(within(60, "the failover starts", starts));
        self.follow_failover();
    }

    fn crash(&mut self) {
        self.fail_over_after(1000);
        self.servers[0].kill();
        self.follow_failover();
        self.fail_over_after(PATIENCE);
    }

    fn fail_over_after(&self, milliseconds: u64) {
        for sentinel in &self.sentinels {
            sentinel
                .run::<()>(&format!("SENTINEL SET service down-after-milliseconds {milliseconds}"));
        }
    }

    /// Waits for the replica to take over, and makes the old primary its replica.
    fn follow_failover(&mut self) {
        self.servers.reverse();
        let [primary, replica] = &self.servers;
        let names_it = |it: &RedisServer| {
            it.run::<(String, u16)>("SENTINEL GET-MASTER-ADDR-BY-NAME service").1 == primary.port
        };
        let is_over = async || self.sentinels.iter().all(names_it);
        self.system.block_on(within(60, "the replica takes over", is_over));
        replica.kill();
        primary.run::<()>("CONFIG SET repl-diskless-sync-delay 0");
        replica.start_as_replica_of(primary);
    }
}

/// Returns the cost of all that was served.
fn load(node: &Server, client: &str, is_over: &AtomicBool) -> u64 {
    let costs = (1..1_000_000).map(|turn| turn * 37 % 200).take_while(|_| !is_over.load(Relaxed));
    let is_served = |cost: &u64| {
        let status = node.get(&format!("/billed/{cost}"), &[("client", client)]).status().as_u16();
        assert!(matches!(status, 200 | 429 | 503), "{status}");
        sleep(Duration::from_millis(if status == 200 { 0 } else { 10 }));
        status == 200
    };
    costs.filter(is_served).sum()
}

/// The most that the losses which were logged for the key can come to.
fn logged(nodes: &[Server], key: &str) -> u64 {
    let logs: String = nodes.iter().map(Server::stderr).collect();
    let number = |line: &str, name| -> u64 {
        line.split(' ').find_map(|field| field.strip_prefix(name)).unwrap().parse().unwrap()
    };
    let losses = logs.lines().filter(|line| line.contains("may be lost") && line.contains(key));
    losses.map(|line| number(line, "charged=").abs_diff(number(line, "cost="))).sum()
}

#[test]
fn what_is_billed_is_what_was_served() {
    let seconds = std::env::var("SOAK_SECONDS").map_or(0, |text| text.parse().unwrap());
    let (end, system) = (Instant::now() + Duration::from_secs(seconds), System::new());
    let primary = RedisServer::default();
    let replica = system.block_on(primary.replica());
    let sentinels = system.block_on(primary.sentinels());
    let url = format!("redis+sentinel://{}/service", hosts(&sentinels));
    let env = [("REDIS_URL", &*url), ("LOG", "")];
    let nodes = [(); 2].map(|()| Server::start(env!("CARGO_BIN_EXE_node"), &env));
    let registry =
        Registry::builder().backend("default", system.block_on(Redis::connect(&url)).unwrap());
    let registry =
        registry.limit("billed", Limit::per_month(1)).limit("paced", Limit::per_second(1));
    let (registry, mut fleet) =
        (registry.build().unwrap(), Fleet { servers: [primary, replica], sentinels, system });

    fleet.fail_over_after(PATIENCE);
    let disturbances = [Fleet::busy_script, Fleet::restart, Fleet::planned_failover, Fleet::crash];
    for (round, disturb) in disturbances.into_iter().cycle().enumerate() {
        if round >= disturbances.len() && Instant::now() >= end {
            break;
        }
        let (client, burst) = (format!("round-{round}"), 20 + round as u64);
        fleet.system.block_on(async {
            registry.publish_limit("paced", Limit::per_second(200).burst(burst)).await.unwrap();
            registry.ban("127.0.0.1", Duration::from_hours(1)).await.unwrap();
            let status = |node: &Server| node.get("/billed/0", &[("client", "probe")]).status();
            within(3, "the ban arrives", async || nodes.iter().all(|it| status(it) == 403)).await;
            registry.unban("127.0.0.1").await.unwrap();
            within(3, "it is lifted", async || nodes.iter().all(|it| status(it) == 200)).await;
            fleet.servers[0].replicate_to(&fleet.servers[1]).await;
        });

        let is_over = AtomicBool::new(false);
        let served: u64 = scope(|scope| {
            let (client, is_over) = (&client, &is_over);
            let nodes = nodes.iter().cycle().take(8);
            let loads: Vec<_> =
                nodes.map(|node| scope.spawn(move || load(node, client, is_over))).collect();
            sleep(Duration::from_secs(1));
            let result =
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| disturb(&mut fleet)));
            sleep(Duration::from_secs(2));
            is_over.store(true, Relaxed);
            result.unwrap();
            loads.into_iter().map(|load| load.join().unwrap()).sum()
        });
        sleep(Duration::from_millis(500));

        let key = actix_trypema::derived_key("billed", &client);
        let billed = fleet.system.block_on(used(&registry.listed_client("billed", &key).unwrap()));
        let doubt = logged(&nodes, &key);
        println!("{client}: {served} served, {billed} billed, losses of up to {doubt} logged");
        assert!(billed.abs_diff(served) <= doubt && doubt < served);
        // Without a lost connection, nothing is in doubt.
        assert!(round % disturbances.len() > 0 || doubt == 0);
        let limit =
            nodes[0].get("/billed/0", &[("client", "probe")]).headers()["x-ratelimit-limit"]
                .clone();
        assert_eq!(limit, burst.to_string());
    }
}
