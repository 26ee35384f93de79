"""Runs commands away from this checkout's import path."""
import os, subprocess, sys

def run(*command, cwd, fails=False, **env):
  env = {**{k: v for k, v in os.environ.items() if k != "PYTHONPATH"}, **env}
  done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
  assert (done.returncode != 0) == fails, done.stdout + done.stderr
  return done.stdout + done.stderr if fails else done.stdout
def python(*arguments, **kwargs): return run(sys.executable, *arguments, **kwargs)

def commit_all(folder):
  for command in "init -q", "config user.name test", "config user.email test@example.com", "add -A", "commit -qm copy":
    run("git", *command.split(), cwd=folder)
