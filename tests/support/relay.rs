use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicU16, Ordering::SeqCst},
    },
    time::Duration,
};

/// A TCP proxy on loopback. A connection stays with the server that it was first led to.
pub struct Relay {
    pub url: String,
    target: Arc<AtomicU16>,
}

impl Relay {
    /// It holds each read of the server's replies back for `latency`.
    pub fn to(port: u16, latency: Duration) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("redis://{}/", listener.local_addr().unwrap());
        let relay = Self { url, target: Arc::new(port.into()) };
        let target = Arc::clone(&relay.target);
        std::thread::spawn(move || {
            for client in listener.incoming().take(10_000).flatten() {
                let Ok(server) = TcpStream::connect(("127.0.0.1", target.load(SeqCst))) else {
                    continue;
                };
                let _ = (client.set_nodelay(true), server.set_nodelay(true));
                for (from, to, pause) in
                    [(&client, &server, Duration::ZERO), (&server, &client, latency)]
                {
                    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                    std::thread::spawn(move || {
                        let mut buffer = [0; 16_384];
                        while let Ok(length @ 1..) = from.read(&mut buffer) {
                            std::thread::sleep(pause);
                            let _ = to.write_all(&buffer[..length]);
                        }
                        let _ = to.shutdown(std::net::Shutdown::Both);
                    });
                }
            }
        });
        relay
    }

    pub fn lead_to(&self, port: u16) {
        self.target.store(port, SeqCst);
    }
}
