//! Programs that we did not write, through `ssh-config`.

use std::{fs, process::Command};

use outrigger_e2e::{Process, Proxy, Stack, outrigger, pattern, until};

use super::{agent_behind, sh};
use crate::kubernetes::network::{Host, Network};

/// A machine with no interface but loopback. Its only way out is a Unix socket that it dials.
async fn walled(stack: &Stack, name: &str, socket: &str) -> (Process, Process, Host) {
    let host = Network::new().await.router;
    let ends = ["TCP-LISTEN:3128,bind=127.0.0.1,fork".into(), format!("UNIX:{socket}")];
    let mut relay = Process::start(host.command("socat").arg("-dd").args(ends));
    relay.printed("listening").await;
    let agent = host.command(outrigger().get_program().to_str().unwrap());
    (agent_behind(stack, agent, name, "127.0.0.1:3128").await, relay, host)
}

/// A terminal of the person's own, which is a window of tmux.
pub struct Screen<'a>(&'a Stack);

impl<'a> Screen<'a> {
    pub async fn open(stack: &'a Stack, command: &str) -> Self {
        let script = stack.write("on-screen", format!("{command}; echo \"exited with $?\"; exec sleep 300"));
        let screen = Self(stack);
        screen.tmux(&format!("-f /dev/null new-session -d -x 100 -y 30 sh {script}")).await;
        screen
    }

    async fn tmux(&self, words: &str) -> String {
        sh(self.0, &format!("tmux -S screen.sock {words}")).await.ok()
    }

    /// As words of a shell.
    pub async fn press(&self, keys: &str) {
        self.tmux(&format!("send-keys {keys}")).await;
    }

    pub async fn shows(&self, text: &str) {
        until(&format!("the screen shows {text:?}"), async || self.tmux("capture-pane -p").await.contains(text)).await;
    }
}

impl Drop for Screen<'_> {
    fn drop(&mut self) {
        let tmux =
            |words: &[&str]| Command::new("tmux").args(["-S", &self.0.scratch("screen.sock")]).args(words).status();
        if std::thread::panicking() {
            let _ = tmux(&["capture-pane", "-p"]);
        }
        let _ = tmux(&["kill-server"]);
    }
}

const PLAYBOOK: &str = r#"
- hosts: all
  gather_facts: false
  vars: {ansible_python_interpreter: /usr/bin/python3, ansible_remote_tmp: "{{ playbook_dir }}/remote"}
  tasks:
    - {shell: echo $OUTRIGGER_MACHINE, register: name}
    - copy: {content: "{{ name.stdout }}\n", dest: "{{ playbook_dir }}/{{ inventory_hostname }}.made"}
"#;

#[tokio::test]
async fn ssh_scp_sftp_rsync_git_and_ansible_reach_machines_that_let_nothing_in_and_have_no_sshd() {
    let (stack, way_out) = (Stack::start_with(&["--no-agent"], &[]).await, Proxy::start());
    let socket = stack.scratch("out.sock");
    let ends = [format!("UNIX-LISTEN:{socket},fork"), format!("TCP:{}", way_out.address)];
    let mut relay = Process::start(Command::new("socat").arg("-dd").args(ends));
    relay.printed("listening").await;
    let _machines = futures::future::join_all(["a", "b", "c"].map(|name| walled(&stack, name, &socket))).await;
    let seen =
        sh(&stack, "ssh -F $CONFIG a.outrigger 'PATH=$PATH:/usr/sbin; ip -br link show up; ss -Hltn'").await.ok();
    assert!(
        matches!(seen.lines().collect::<Vec<_>>()[..], [link, relay] if link.starts_with("lo ") && relay.contains(":3128")),
        "{seen}"
    );

    stack.write("data", pattern(3_000_000));
    stack.write("playbook.yaml", PLAYBOOK);
    let files = r#"
        mkdir -p tree/below there; cp data tree/below/; ln -s below/data tree/link; echo odd >tree/$'caf\xe9 name'
        chmod 640 data; touch -d 2020-02-02 data
        scp -F $CONFIG -p data a.outrigger:$PWD/there/; scp -F $CONFIG -p a.outrigger:$PWD/there/data back
        cmp data back; stat -c '%a %.10y' back
        scp -F $CONFIG -O data a.outrigger:$PWD/there/old-way; cmp data there/old-way
        scp -F $CONFIG -r tree b.outrigger:$PWD/there/by-scp; diff -r tree there/by-scp
        sftp -F $CONFIG -b - b.outrigger >listing <<END
            cd $PWD/there
            mkdir made
            put data made/one
            rename made/one made/two
            chmod 600 made/two
            ln -s two made/link
            ls -l made
            get made/link got
            rm made/link
END
        cmp data got; ls there/made; grep -c '^-rw------- .* 3000000 .*two$' listing
        rsync -a -e "ssh -F $CONFIG" tree/ c.outrigger:$PWD/there/by-rsync; diff -r tree there/by-rsync; readlink there/by-rsync/link"#;
    assert_eq!(sh(&stack, files).await.ok(), "640 2020-02-02\ntwo\n1\nbelow/data\n");

    let git = r#"
        export GIT_SSH_COMMAND="ssh -F $CONFIG"; git config --global user.name Tests; git config --global user.email tests@example.com
        git init -q --bare -b main origin.git; git clone -q a.outrigger:$PWD/origin.git one
        cp data one/; git -C one add data; git -C one commit -qm Add; git -C one push -q origin HEAD:main
        git clone -q ssh://b.outrigger$PWD/origin.git two; cmp data two/data"#;
    sh(&stack, git).await.ok();

    let ansible = r#"
        export ANSIBLE_SSH_ARGS="-F $CONFIG -o ControlMaster=auto -o ControlPersist=2s" ANSIBLE_TIMEOUT=120
        ansible-playbook -i a.outrigger,b.outrigger,c.outrigger playbook.yaml >&2; cat ?.outrigger.made"#;
    assert_eq!(sh(&stack, ansible).await.ok(), "a\nb\nc\n");

    let (inner, notes) = (stack.scratch("inner.sock"), stack.scratch("notes"));
    let screen =
        Screen::open(&stack, &format!("ssh -F $CONFIG -t a.outrigger tmux -S {inner} -f /dev/null new-session sh"))
            .await;
    // The status line lags, and a program that is leaving drops what was typed meanwhile.
    let asked = format!("tmux -S {inner} display -p '#{{pane_current_command}}'");
    let is_back = async || until("the shell is back", async || sh(&stack, &asked).await.ok() == "sh\n").await;
    screen.shows("[0] 0:").await;
    screen.press(&format!("'vim -u NONE -N {notes}' Enter")).await;
    screen.shows("[New").await;
    screen.press("'iwritten in vim' Escape ':wq' Enter").await;
    until("vim has saved it", async || fs::read_to_string(&notes).is_ok_and(|text| text == "written in vim\n")).await;
    is_back().await;
    screen.press("top Enter").await;
    screen.shows("load average").await;
    screen.tmux("resize-window -x 132 -y 43").await;
    until("the far side has the new size", async || {
        sh(&stack, &format!("tmux -S {inner} display -p '#{{client_width}}x#{{client_height}}'")).await.ok()
            == "132x43\n"
    })
    .await;
    screen.press("C-c").await;
    is_back().await;
    screen.press("'clear; stty size' Enter").await;
    screen.shows("42 132").await;
    screen.press("exit Enter").await;
    screen.shows("exited with 0").await;
}

#[tokio::test]
async fn our_own_client_passes_on_keys_and_sizes_and_puts_the_terminal_back() {
    let stack = Stack::start().await;
    let script =
        "before=$(stty -g); outrigger ssh -t local 'PS1=there: sh'; echo \"left with $?\"; [ $before = $(stty -g) ]";
    let screen = Screen::open(&stack, script).await;
    screen.shows("there:").await;
    screen.press("'echo be$((1))gun; sleep 3000' Enter").await;
    screen.shows("be1gun").await;
    screen.press("C-c").await;
    screen.tmux("resize-window -x 90 -y 25").await;
    screen.press("'until [ \"$(stty size)\" = \"25 90\" ]; do sleep 0.1; done; echo re$((1))sized' Enter").await;
    screen.shows("re1sized").await;
    screen.press("'~.'").await;
    screen.shows("left with 255\nexited with 0").await;
}
