use std::{
    process::{Child, Command, Stdio},
    sync::Mutex,
    time::{Duration, Instant},
};

use actix_trypema::redis::{self, FromRedisValue};
use tempfile::TempDir;

/// A `redis-server` of the test's own, on a free loopback port. It is killed when this is dropped.
pub struct RedisServer {
    pub port: u16,
    options: Vec<String>,
    env: Vec<(String, String)>,
    folder: TempDir,
    child: Mutex<Option<Child>>,
}

impl Default for RedisServer {
    fn default() -> Self {
        Self::with_options(&[])
    }
}

impl RedisServer {
    pub fn with_options(options: &[&str]) -> Self {
        Self::with(options, &[])
    }

    pub fn with(options: &[&str], env: &[(&str, &str)]) -> Self {
        let server = Self {
            port: crate::free_port(),
            options: options.iter().map(ToString::to_string).collect(),
            env: env.iter().map(|&(name, value)| (name.into(), value.into())).collect(),
            folder: TempDir::new().unwrap(),
            child: Mutex::default(),
        };
        server.start();
        server
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}/", self.port)
    }

    /// Three Sentinels that watch this server as `service`, and know each other and its replica.
    pub async fn sentinels(&self) -> Vec<Self> {
        let sentinels = Vec::from([(); 3].map(|()| Self::with_options(&["--sentinel"])));
        for sentinel in &sentinels {
            sentinel.run::<()>(&format!("SENTINEL MONITOR service 127.0.0.1 {} 2", self.port));
            sentinel.run::<()>(
                "SENTINEL SET service down-after-milliseconds 1000 failover-timeout 3000",
            );
        }
        let is_ready =
            |it: &Self| it.run::<String>("INFO sentinel").contains("slaves=1,sentinels=3");
        crate::within(30, "the Sentinels meet", async || sentinels.iter().all(is_ready)).await;
        sentinels
    }

    /// Starts it empty, and waits until it listens.
    pub fn start(&self) {
        let _ = std::fs::remove_file(self.folder.path().join("dump.rdb"));
        self.start_with(&[]);
    }

    pub fn start_as_replica_of(&self, primary: &Self) {
        self.start_with(&["--replicaof", "127.0.0.1", &primary.port.to_string()]);
    }

    /// Shuts it down with its data saved. It then answers `LOADING` for about that long.
    pub fn restart_with_data(&self, loading: Duration) {
        let filler: String = (0..500).map(|key| format!(" filler{key} {key:0100}")).collect();
        self.run::<()>(&format!("MSET{filler}"));
        let delay = loading.as_micros() / self.run::<u128>("DBSIZE");
        let _ = self.try_run::<()>("SHUTDOWN SAVE");
        self.child.lock().unwrap().take().unwrap().wait().unwrap();
        let slowly = ["--loading-process-events-interval-bytes", "1024", "--key-load-delay"];
        self.start_with(&[&slowly[..], &[&delay.to_string()]].concat());
    }

    /// Runs a script that does not end, and so answers `BUSY`, until `SCRIPT KILL`.
    pub fn keep_busy(&self) {
        self.run::<()>("CONFIG SET busy-reply-threshold 10");
        let mut connection = redis::Client::open(self.url()).unwrap().get_connection().unwrap();
        let endless = redis::cmd("EVAL").arg("while true do end").arg(0).clone();
        std::thread::spawn(move || endless.exec(&mut connection));
        while self.try_run::<()>("PING").is_ok() {}
    }

    fn start_with(&self, options: &[&str]) {
        // A Sentinel must have a file to write its state to.
        std::fs::write(self.folder.path().join("redis.conf"), "").unwrap();
        let child = Command::new("redis-server")
            .arg("redis.conf")
            .args(["--bind", "127.0.0.1", "--port", &self.port.to_string(), "--save", ""])
            .args(&self.options)
            .args(options)
            .envs(self.env.iter().cloned())
            .current_dir(&self.folder)
            .stdout(Stdio::null())
            .spawn()
            .expect("these tests need `redis-server` 7 or later on PATH; `tests/run` installs it");
        *self.child.lock().unwrap() = Some(child);
        let deadline = Instant::now() + Duration::from_secs(10);
        while std::net::TcpStream::connect(("127.0.0.1", self.port)).is_err() {
            assert!(Instant::now() < deadline, "redis-server did not start");
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    pub fn kill(&self) {
        if let Some(mut child) = self.child.lock().unwrap().take() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }

    pub fn pause(&self) {
        self.signal("STOP");
    }

    pub fn resume(&self) {
        self.signal("CONT");
    }

    fn signal(&self, name: &str) {
        crate::signal(name, [self.child.lock().unwrap().as_ref().unwrap().id()]);
    }

    /// Runs a command whose words are separated by spaces.
    pub fn run<T: FromRedisValue>(&self, command: &str) -> T {
        self.try_run(command).unwrap()
    }

    pub fn try_run<T: FromRedisValue>(&self, command: &str) -> redis::RedisResult<T> {
        let mut connection = redis::Client::open(self.url()).unwrap().get_connection().unwrap();
        let words: Vec<_> = command.split(' ').collect();
        redis::cmd(words[0]).arg(&words[1..]).query(&mut connection)
    }

    /// A replica that has caught up with this server.
    pub async fn replica(&self) -> Self {
        self.run::<()>("CONFIG SET repl-diskless-sync-delay 0");
        let replica = Self::default();
        replica.run::<()>(&format!("REPLICAOF 127.0.0.1 {}", self.port));
        crate::within(20, "the replica is in sync", async || replica.is_in_sync()).await;
        replica
    }

    pub fn is_in_sync(&self) -> bool {
        self.run::<String>("INFO replication").contains("master_link_status:up")
    }

    /// Waits until `replica` has all that this server has.
    pub async fn replicate_to(&self, replica: &Self) {
        let offset = self.stat("master_repl_offset");
        let has_all = async || replica.is_in_sync() && replica.stat("master_repl_offset") >= offset;
        crate::within(20, "the replica catches up", has_all).await;
    }

    pub fn keys(&self) -> Vec<String> {
        let mut keys: Vec<String> = self.run("KEYS *");
        keys.sort();
        keys
    }

    /// A number in `INFO`.
    pub fn stat(&self, name: &str) -> u64 {
        let info: String = self.run("INFO");
        let value = info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value.unwrap().parse().unwrap()
    }

    /// How often it has been sent the command, which is in lower case.
    pub fn calls_of(&self, command: &str) -> u64 {
        let info: String = self.run("INFO commandstats");
        let prefix = format!("cmdstat_{command}:calls=");
        let calls = info.lines().find_map(|line| line.strip_prefix(&prefix)?.split(',').next());
        calls.map_or(0, |calls| calls.parse().unwrap())
    }

    /// The scripts that it has run, leaving out those it did not know.
    pub fn script_calls(&self) -> u64 {
        let info: String = self.run("INFO commandstats");
        let field = |line: &str, name| -> Option<u64> {
            line.split([',', ':']).find_map(|field| field.strip_prefix(name))?.trim().parse().ok()
        };
        let lines = info.lines().filter(|line| line.starts_with("cmdstat_eval"));
        lines
            .map(|line| field(line, "calls=").unwrap() - field(line, "failed_calls=").unwrap())
            .sum()
    }
}

impl Drop for RedisServer {
    fn drop(&mut self) {
        self.kill();
    }
}
