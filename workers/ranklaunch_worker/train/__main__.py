from ranklaunch_worker.train.main import main

if __name__ == "__main__":
    main()
