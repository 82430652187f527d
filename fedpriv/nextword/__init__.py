"""The paper's next-word LSTM as a task, with its vocabulary, metrics and native kernel."""
