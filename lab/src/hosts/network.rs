//! Faults on a machine's link: packets that are dropped, and packets that are late.

use std::time::Duration;

use anyhow::Result;

use super::machine::{Direction, Machine};

/// Not every kernel has netem, so the link is led through wirefilter: the address moves to the tap `near`, and the tap
/// `far` is bridged to the real link. `near` takes the hardware address too, which the neighbours remember.
const SPLICE: &str = r#"
    if [ ! -d /tmp/wire ]; then
        read -r mac </sys/class/net/eth0/address
        set -- $(ip -brief -4 address show eth0)
        ip tuntap add near mode tap
        ip tuntap add far mode tap
        ip link add wire type bridge
        ip address flush eth0
        ip link set eth0 address "06${mac#??}" master wire
        ip link set far master wire up
        ip link set wire up
        ip link set near address "$mac" up
        ip address add "$3" dev near
        vde_switch --daemon --hub --tap near --sock /tmp/wire </dev/null >/tmp/wire.log 2>&1
    fi
    if [ -f /tmp/wire.pid ]; then
        read -r pid </tmp/wire.pid
        kill "$pid"
        while [ -d "/proc/$pid" ]; do sleep 0.01; done
    fi
"#;

impl Machine {
    /// Drops the packets between this machine and those, in silence. Cuts add up until [`mend`](Self::mend).
    pub async fn cut(&self, direction: Direction, from: impl IntoIterator<Item = &Self>) -> Result<()> {
        let ips: Vec<_> = from.into_iter().map(|machine| machine.ip.as_str()).collect();
        self.drop_packets("cut", direction, &format!("ip PEER {{ {} }}", ips.join(", "))).await
    }

    /// Drops what is sent to one TCP port of this machine, as a firewall does, until [`mend`](Self::mend).
    pub async fn filter(&self, port: u16) -> Result<()> {
        self.drop_packets("cut", Direction::In, &format!("tcp dport {port}")).await
    }

    /// Ends this machine's cuts.
    pub async fn mend(&self) -> Result<()> {
        self.pass_packets("cut").await
    }

    /// Delays every packet of this machine by so much, each way. Zero ends the delay.
    pub async fn delay(&self, delay: Duration) -> Result<()> {
        // It ends when its standard input does, so it reads a pipe that it holds open itself.
        let wire = format!(
            "[ -p /tmp/wire.in ] || mkfifo /tmp/wire.in
             wirefilter -v /tmp/wire:tap://far -d {} 0<>/tmp/wire.in >>/tmp/wire.log 2>&1 &
             echo $! >/tmp/wire.pid
             until read -r up </sys/class/net/far/carrier && [ $up = 1 ]; do kill -0 $!; sleep 0.01; done",
            delay.as_millis()
        );
        self.script(&format!("{SPLICE}{wire}")).await.map(drop)
    }
}
