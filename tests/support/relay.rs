use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU16, Ordering::SeqCst},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

/// A TCP proxy on loopback. A connection stays with the server that it was first led to.
pub struct Relay {
    pub url: String,
    pub port: u16,
    target: Arc<AtomicU16>,
    /// While a test has a weak reference to this, no reply is passed on.
    holds: Arc<()>,
    clients: Arc<Mutex<Vec<TcpStream>>>,
}

impl Relay {
    /// Each of the server's replies arrives `latency` later.
    pub fn to(port: u16, latency: Duration) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("redis://{}/", listener.local_addr().unwrap());
        let relay = Self {
            url,
            port: listener.local_addr().unwrap().port(),
            target: Arc::new(port.into()),
            holds: Arc::default(),
            clients: Arc::default(),
        };
        let (target, holds) = (Arc::clone(&relay.target), Arc::clone(&relay.holds));
        let clients = Arc::downgrade(&relay.clients);
        thread::spawn(move || {
            for client in listener.incoming().take(10_000).flatten() {
                let Ok(server) = TcpStream::connect(("127.0.0.1", target.load(SeqCst))) else {
                    continue;
                };
                let _ = (client.set_nodelay(true), server.set_nodelay(true));
                forward(&client, &server, Duration::ZERO, Arc::default());
                forward(&server, &client, latency, Arc::clone(&holds));
                clients.upgrade().inspect(|clients| clients.lock().unwrap().push(client));
            }
        });
        relay
    }

    pub fn lead_to(&self, port: u16) {
        self.target.store(port, SeqCst);
    }

    /// Closes every connection, without the replies that are on their way.
    pub fn cut(&self) {
        for client in self.clients.lock().unwrap().drain(..) {
            let _ = client.shutdown(Shutdown::Both);
        }
    }

    /// Holds the server's replies back until the result is dropped.
    pub fn hold_answers(&self) -> impl Sized + use<> {
        Arc::downgrade(&self.holds)
    }
}

fn forward(from: &TcpStream, to: &TcpStream, latency: Duration, holds: Arc<()>) {
    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
    let (sender, in_transit) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = [0; 16_384];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let _ = sender.send((Instant::now() + latency, buffer[..length].to_vec()));
        }
    });
    thread::spawn(move || {
        for (arrival, bytes) in in_transit {
            thread::sleep(arrival.saturating_duration_since(Instant::now()));
            while Arc::weak_count(&holds) > 0 {
                thread::sleep(Duration::from_millis(1));
            }
            let _ = to.write_all(&bytes);
        }
        let _ = to.shutdown(Shutdown::Both);
    });
}
