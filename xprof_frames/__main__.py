from xprof_frames.cli import run_process

if __name__ == "__main__":
    run_process()
