use crate::{RedisServer, free_port, within};

/// Three primaries, each with a replica.
pub struct Cluster {
    pub primaries: Vec<RedisServer>,
    pub replicas: Vec<RedisServer>,
}

/// A cluster node that knows no other.
pub fn cluster_node() -> RedisServer {
    let options = "--cluster-enabled yes --cluster-node-timeout 1500 --cluster-require-full-coverage no \
        --repl-diskless-sync-delay 0 --cluster-replica-validity-factor 0 --cluster-port";
    let bus = free_port().to_string();
    RedisServer::with_options(&options.split_whitespace().chain([&*bus]).collect::<Vec<_>>())
}

impl Cluster {
    pub async fn start() -> Self {
        let [primaries, replicas] = [(); 2].map(|()| Vec::from([(); 3].map(|()| cluster_node())));
        let cluster = Self { primaries, replicas };
        for (epoch, (node, slots)) in
            (1..).zip(cluster.primaries.iter().zip(["0 5460", "5461 10922", "10923 16383"]))
        {
            node.run::<()>(&format!("CLUSTER SET-CONFIG-EPOCH {epoch}"));
            node.run::<()>(&format!("CLUSTER ADDSLOTSRANGE {slots}"));
        }
        for node in cluster.nodes() {
            let (_, bus): (String, u16) = node.run("CONFIG GET cluster-port");
            cluster.primaries[0].run::<()>(&format!("CLUSTER MEET 127.0.0.1 {} {bus}", node.port));
        }
        cluster.all_see("the nodes meet", |nodes| nodes.matches("master").count() == 6).await;
        for (primary, replica) in cluster.primaries.iter().zip(&cluster.replicas) {
            replica
                .run::<()>(&format!("CLUSTER REPLICATE {}", primary.run::<String>("CLUSTER MYID")));
        }
        cluster
            .all_see("the replicas are known", |nodes| nodes.matches("slave").count() == 3)
            .await;
        let is_up =
            |node: &RedisServer| node.run::<String>("CLUSTER INFO").contains("cluster_state:ok");
        let is_ready = async || {
            cluster.nodes().all(is_up) && cluster.replicas.iter().all(RedisServer::is_in_sync)
        };
        within(30, "the cluster is up", is_ready).await;
        cluster
    }

    pub fn nodes(&self) -> impl Iterator<Item = &RedisServer> {
        self.primaries.iter().chain(&self.replicas)
    }

    async fn all_see(&self, what: &str, holds: impl Fn(&str) -> bool) {
        let sees = |node: &RedisServer| holds(&node.run::<String>("CLUSTER NODES"));
        within(30, what, async || self.nodes().all(sees)).await;
    }

    pub fn url(&self) -> String {
        let [first, second] = [0, 1].map(|index| self.primaries[index].port);
        format!("redis+cluster://127.0.0.1:{first},127.0.0.1:{second}")
    }
}
